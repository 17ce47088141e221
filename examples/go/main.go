// Usage: client ADDRESS MESSAGE SECONDS
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "nanoserve/v1"
)

const enoughTokens = 200

// gRPC retries a call that was refused, after the wait that the server asks for.
const retries = `{"methodConfig": [{
	"name": [{"service": "nanoserve.v1.InferenceService"}],
	"retryPolicy": {"maxAttempts": 5, "initialBackoff": "0.2s", "maxBackoff": "5s",
		"backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"]}}]}`

func stream(client pb.InferenceServiceClient, message string, limit time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel() // stops the model's work if we leave early
	chat := &pb.Chat{Messages: []*pb.Message{{Role: "user", Content: message}}}
	pieces, err := client.GenerateStream(ctx, &pb.GenerateRequest{
		Input:    &pb.GenerateRequest_Chat{Chat: chat},
		Sampling: &pb.SamplingParams{Temperature: proto.Float64(0)},
	})
	for tokens := 0; err == nil && tokens < enoughTokens; {
		var piece *pb.GenerateStreamResponse
		piece, err = pieces.Recv()
		fmt.Print(piece.GetDelta().GetText())
		tokens += len(piece.GetDelta().GetTokenIds())
	}
	if err == io.EOF {
		return nil
	}
	return err
}

// Returns nanoserve's reason, such as PROMPT_TOO_LONG, or the status code if gRPC itself failed.
func reason(failure *status.Status) string {
	for _, detail := range failure.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return info.Reason
		}
	}
	return failure.Code().String()
}

func main() {
	limit, err := time.ParseDuration(os.Args[3] + "s")
	if err != nil {
		log.Fatal(err)
	}
	channel, err := grpc.Dial(os.Args[1], grpc.WithInsecure(), grpc.WithDefaultServiceConfig(retries))
	if err != nil {
		log.Fatal(err)
	}
	defer channel.Close()
	if err := stream(pb.NewInferenceServiceClient(channel), os.Args[2], limit); err != nil {
		failure := status.Convert(err)
		log.Fatalf("%s: %s", reason(failure), failure.Message())
	}
}
