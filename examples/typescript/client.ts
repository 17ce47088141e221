// Usage: node build/client.js ADDRESS MESSAGE SECONDS [tools]
//
// ADDRESS is the gRPC port as HOST:PORT, or the HTTP port as a URL.
// NANOSERVE_API_KEY holds the key. TLS_CA names a file of certificates to trust, and turns TLS on.
import { readFileSync } from "node:fs";
import { create } from "@bufbuild/protobuf";
import { Code, ConnectError, createClient } from "@connectrpc/connect";
import { createConnectTransport, createGrpcTransport } from "@connectrpc/connect-node";
import * as pb from "./generated/nanoserve/v1/inference_pb.js";
import { describe, generate } from "./resume.js";

const ENOUGH_TOKENS = 200;

const integer = { type: "integer", minimum: -1e6, maximum: 1e6 };
const multiply = create(pb.ToolSchema, {
  name: "multiply",
  description: "Multiplies two integers.",
  strict: true, // the arguments are sure to fit the schema
  parametersJson: JSON.stringify({ type: "object", required: ["a", "b"], properties: { a: integer, b: integer } }),
});

const [address, content, seconds, withTools] = process.argv.slice(2);
if (seconds === undefined) {
  console.error("usage: client ADDRESS MESSAGE SECONDS [tools]");
  process.exit(1);
}
const { NANOSERVE_API_KEY, TLS_CA } = process.env;
const nodeOptions = TLS_CA ? { ca: readFileSync(TLS_CA) } : {};
// In a browser or an edge runtime, take createConnectTransport from @connectrpc/connect-web.
// Without pings, a gRPC stream from a host that has vanished would wait for its deadline.
const transport = address.includes("://")
  ? createConnectTransport({ baseUrl: address, httpVersion: "1.1", nodeOptions })
  : createGrpcTransport({ baseUrl: `${TLS_CA ? "https" : "http"}://${address}`, nodeOptions, pingIntervalMs: 10_000 });
const client = createClient(pb.InferenceService, transport);

// One signal ends the whole conversation, at its deadline or when the user presses Ctrl-C.
const caller = new AbortController();
const deadline = new ConnectError("the deadline has passed", Code.DeadlineExceeded);
setTimeout(() => caller.abort(deadline), 1000 * Number(seconds)).unref();
process.once("SIGINT", () => caller.abort(new ConnectError("interrupted", Code.Canceled)));
const headers = new Headers(NANOSERVE_API_KEY ? { authorization: `Bearer ${NANOSERVE_API_KEY}` } : {});

// Prints the assistant's turn as it arrives, and returns it as a message.
async function answer(chat: pb.Chat): Promise<pb.Message> {
  const turn = create(pb.MessageSchema, { role: "assistant" });
  const request = create(pb.GenerateRequestSchema, { input: { case: "chat", value: chat } });
  let tokens = 0;
  for await (const delta of generate(client, request, { headers, signal: caller.signal })) {
    process.stdout.write(delta.text);
    turn.content += delta.text;
    turn.reasoning += delta.reasoning;
    // A call's first piece has its id and name, and later ones add to its arguments.
    for (const piece of delta.toolCalls) {
      if (piece.index === turn.toolCalls.length) turn.toolCalls.push(piece);
      else turn.toolCalls[piece.index].argumentsJson += piece.argumentsJson;
    }
    tokens += delta.tokenIds.length;
    if (tokens >= ENOUGH_TOKENS && turn.toolCalls.length === 0) break;
  }
  return turn;
}

// Runs the model's tool calls and sends their results back, until it answers in text.
async function converse(chat: pb.Chat): Promise<void> {
  for (;;) {
    const turn = await answer(chat);
    if (turn.toolCalls.length === 0) return;
    chat.messages.push(turn);
    for (const call of turn.toolCalls) {
      const { a, b } = JSON.parse(call.argumentsJson);
      const result = String(a * b);
      console.log(`${call.name}(${call.argumentsJson}) = ${result}`);
      chat.messages.push(create(pb.MessageSchema, { role: "tool", toolCallId: call.id, content: result }));
    }
    chat.toolChoice = pb.ToolChoice.AUTO;
    chat.toolName = "";
  }
}

// The first turn must call the tool. ToolChoice.AUTO would leave that to the model.
const tools = withTools ? { tools: [multiply], toolChoice: pb.ToolChoice.NAMED, toolName: multiply.name } : {};
try {
  await converse(create(pb.ChatSchema, { messages: [{ role: "user", content }], ...tools }));
} catch (error) {
  console.error(describe(ConnectError.from(error)));
  process.exitCode = 1;
}
