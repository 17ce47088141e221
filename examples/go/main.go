// Usage: client ADDRESS MESSAGE SECONDS [tools]
//
// NANOSERVE_API_KEY holds the key. TLS_CA names a file of certificates to trust, and turns TLS on.
package main

//go:generate protoc -I ../../protos --go_out=. --go_opt=paths=source_relative --go-grpc_out=. --go-grpc_opt=paths=source_relative nanoserve/v1/inference.proto

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"

	pb "nanoserve.example/nanoserve/v1"
)

const enoughTokens = 200

var multiply = &pb.Tool{
	Name:        "multiply",
	Description: "Multiplies two integers.",
	Strict:      true, // the arguments are sure to fit the schema
	ParametersJson: `{"type": "object", "required": ["a", "b"], "properties": {
		"a": {"type": "integer", "minimum": -1000000, "maximum": 1000000},
		"b": {"type": "integer", "minimum": -1000000, "maximum": 1000000}}}`,
}

// Prints the assistant's turn as it arrives, and returns it as a message.
func answer(ctx context.Context, client pb.InferenceServiceClient, chat *pb.Chat) (*pb.Message, error) {
	turn := &pb.Message{Role: "assistant"}
	request := &pb.GenerateRequest{Input: &pb.GenerateRequest_Chat{Chat: chat}}
	tokens := 0
	err := generate(ctx, client, request, func(delta *pb.Choice) bool {
		fmt.Print(delta.Text)
		turn.Content += delta.Text
		turn.Reasoning += delta.Reasoning
		// A call's first piece has its id and name, and later ones add to its arguments.
		for _, piece := range delta.ToolCalls {
			if int(piece.Index) == len(turn.ToolCalls) {
				turn.ToolCalls = append(turn.ToolCalls, piece)
			} else {
				turn.ToolCalls[piece.Index].ArgumentsJson += piece.ArgumentsJson
			}
		}
		tokens += len(delta.TokenIds)
		return tokens < enoughTokens || len(turn.ToolCalls) > 0
	})
	return turn, err
}

// Runs the model's tool calls and sends their results back, until it answers in text.
func converse(ctx context.Context, client pb.InferenceServiceClient, chat *pb.Chat) error {
	for {
		turn, err := answer(ctx, client, chat)
		if err != nil || len(turn.ToolCalls) == 0 {
			return err
		}
		chat.Messages = append(chat.Messages, turn)
		for _, call := range turn.ToolCalls {
			var arguments struct{ A, B int64 }
			if err := json.Unmarshal([]byte(call.ArgumentsJson), &arguments); err != nil {
				return err // the answer ran out of context
			}
			result := fmt.Sprint(arguments.A * arguments.B)
			fmt.Printf("%s(%s) = %s\n", call.Name, call.ArgumentsJson, result)
			chat.Messages = append(chat.Messages, &pb.Message{Role: "tool", ToolCallId: call.Id, Content: result})
		}
		chat.ToolChoice = pb.ToolChoice_TOOL_CHOICE_AUTO
		chat.ToolName = ""
	}
}

// Dial and WithInsecure work in every grpc-go. From 1.63 on, you may prefer NewClient.
func connect(address string) (*grpc.ClientConn, error) {
	security := grpc.WithInsecure()
	if file := os.Getenv("TLS_CA"); file != "" {
		trusted, err := credentials.NewClientTLSFromFile(file, "")
		if err != nil {
			return nil, err
		}
		security = grpc.WithTransportCredentials(trusted)
	}
	// Without pings, a stream from a host that has vanished would wait for its deadline.
	pings := grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second})
	return grpc.Dial(address, security, pings)
}

func main() {
	log.SetFlags(0)
	if len(os.Args) < 4 {
		log.Fatal("usage: client ADDRESS MESSAGE SECONDS [tools]")
	}
	limit, err := time.ParseDuration(os.Args[3] + "s")
	if err != nil {
		log.Fatal(err)
	}
	channel, err := connect(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	defer channel.Close()

	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	if key := os.Getenv("NANOSERVE_API_KEY"); key != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
	}
	chat := &pb.Chat{Messages: []*pb.Message{{Role: "user", Content: os.Args[2]}}}
	if len(os.Args) > 4 {
		// The first turn must call the tool. TOOL_CHOICE_AUTO would leave that to the model.
		chat.Tools = []*pb.Tool{multiply}
		chat.ToolChoice = pb.ToolChoice_TOOL_CHOICE_NAMED
		chat.ToolName = multiply.Name
	}
	if err := converse(ctx, pb.NewInferenceServiceClient(channel), chat); err != nil {
		log.Fatal(describe(err))
	}
}
