// Usage: node client.js ADDRESS MESSAGE SECONDS
import * as grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import { parse } from "protobufjs";
import type { ProtoGrpcType } from "./generated/inference";
import type { GenerateStreamResponse__Output } from "./generated/nanoserve/v1/GenerateStreamResponse";

const ENOUGH_TOKENS = 200;

// gRPC retries a call that was refused, after the wait that the server asks for.
const retryPolicy = {
  maxAttempts: 5,
  initialBackoff: "0.2s",
  maxBackoff: "5s",
  backoffMultiplier: 2,
  retryableStatusCodes: ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
};
const methodConfig = [{ name: [{ service: "nanoserve.v1.InferenceService" }], retryPolicy }];

// These are just the fields of google.rpc.Status that are needed to read the reason.
const Status = parse(`syntax = "proto3";
  message Status { repeated Any details = 3; }
  message Any { ErrorInfo value = 2; }
  message ErrorInfo { string reason = 1; }`).root.lookupType("Status");

// Returns nanoserve's reason, such as PROMPT_TOO_LONG, or the status code if gRPC itself failed.
function reason(failure: grpc.ServiceError): string {
  const [status] = failure.metadata.get("grpc-status-details-bin") as Buffer[];
  return status ? Status.decode(status).toJSON().details[0].value.reason : grpc.status[failure.code];
}

async function main(address: string, content: string, seconds: string): Promise<void> {
  const definition = loadSync(`${__dirname}/inference.proto`, { defaults: true });
  const { nanoserve } = grpc.loadPackageDefinition(definition) as unknown as ProtoGrpcType;
  const client = new nanoserve.v1.InferenceService(address, grpc.credentials.createInsecure(), {
    "grpc.service_config": JSON.stringify({ methodConfig }),
  });
  const call = client.GenerateStream(
    { chat: { messages: [{ role: "user", content }] }, sampling: { temperature: 0 } },
    { deadline: Date.now() + 1000 * Number(seconds) },
  );
  try {
    let tokens = 0;
    for await (const { delta } of call as AsyncIterable<GenerateStreamResponse__Output>) {
      process.stdout.write(delta!.text);
      tokens += delta!.tokenIds.length;
      if (tokens >= ENOUGH_TOKENS) break;
    }
  } catch (error) {
    const failure = error as grpc.ServiceError;
    console.error(`${reason(failure)}: ${failure.details}`);
    process.exitCode = 1;
  } finally {
    call.on("error", () => {}).cancel(); // stops the model's work if we left early
    client.close();
  }
}

main(process.argv[2], process.argv[3], process.argv[4]);
