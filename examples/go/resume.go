package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"math/rand"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "nanoserve.example/nanoserve/v1"
)

// Takes each piece of an answer, and returns false to cancel the rest.
type receiver func(delta *pb.Choice) bool

// Streams an answer of one choice. If the router dies or is busy, this tries again until ctx ends,
// and the answer goes on where it broke off. It records its progress in the request.
func generate(ctx context.Context, client pb.InferenceServiceClient, request *pb.GenerateRequest, receive receiver) error {
	if request.Sampling == nil {
		request.Sampling = &pb.SamplingParams{}
	}
	for {
		err := attempt(ctx, client, request, receive)
		delay, isRetryable := retryDelay(err)
		if !isRetryable || ctx.Err() != nil {
			return err
		}
		log.Printf("%s; retrying after %d tokens, with seed %d",
			describe(err), len(request.ResumeTokenIds), request.Sampling.GetSeed())
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return err
		}
	}
}

func attempt(ctx context.Context, client pb.InferenceServiceClient, request *pb.GenerateRequest, receive receiver) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel() // stops the model's work if we leave early
	stream, err := client.GenerateStream(ctx, request)
	if err != nil {
		return err
	}
	for isFinished := false; ; {
		piece, err := stream.Recv()
		switch {
		case isFinished:
			return nil // the answer is whole, however the stream ends
		case err == io.EOF:
			return status.Error(codes.Unavailable, "the stream ended before its answer")
		case err != nil:
			return err
		}
		if piece.Seed != nil { // only the first message has these
			request.Sampling.Seed = piece.Seed
			request.Fingerprint = piece.Fingerprint
			request.RequestId = piece.RequestId
		}
		request.ResumeTokenIds = append(request.ResumeTokenIds, piece.Delta.TokenIds...)
		request.ResumeReceipt = piece.Receipt // so that a retry is not charged again
		isFinished = piece.Delta.FinishReason != pb.FinishReason_FINISH_REASON_UNSPECIFIED
		if !receive(piece.Delta) {
			return nil
		}
	}
}

func retryDelay(err error) (delay time.Duration, isRetryable bool) {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			return info.RetryDelay.AsDuration(), true
		}
	}
	// The delay is random, so that the clients of a dead router do not all come back at once.
	delay = time.Duration(500+rand.Intn(500)) * time.Millisecond
	// A router that runs out of time to drain cancels its streams.
	return delay, status.Code(err) == codes.Unavailable || status.Code(err) == codes.Canceled
}

// Starts with nanoserve's reason, such as PROMPT_TOO_LONG, or the status code if gRPC itself failed.
func describe(err error) string {
	failure := status.Convert(err)
	reason, data := failure.Code().String(), ""
	for _, detail := range failure.Details() {
		switch detail := detail.(type) {
		case *errdetails.ErrorInfo:
			reason = detail.Reason
			if limit, ok := detail.Metadata["limit"]; ok {
				data += fmt.Sprintf(" [limit %s]", limit)
			}
		case *errdetails.BadRequest:
			data += fmt.Sprintf(" [field %s]", detail.FieldViolations[0].Field)
		}
	}
	return fmt.Sprintf("%s: %s%s", reason, failure.Message(), data)
}
