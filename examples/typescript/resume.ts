// This file uses nothing of Node's own.
import { create } from "@bufbuild/protobuf";
import { type CallOptions, type Client, Code, ConnectError } from "@connectrpc/connect";
import { BadRequestSchema, ErrorInfoSchema, RetryInfoSchema } from "./generated/error_details_pb.js";
import * as pb from "./generated/nanoserve/v1/inference_pb.js";

export type Inference = Client<typeof pb.InferenceService>;

// Connect-ES reports a lost connection with any of these, depending on the transport and the moment.
const CONNECTION_LOST = [Code.Unavailable, Code.Canceled, Code.Aborted, Code.Unknown, Code.Internal];

// Streams an answer of one choice. If the router dies or is busy, this tries again until the signal
// aborts, and the answer goes on where it broke off. It records its progress in the request.
export async function* generate(
  client: Inference,
  request: pb.GenerateRequest,
  options: CallOptions & { signal: AbortSignal },
): AsyncGenerator<pb.Choice> {
  const sampling = (request.sampling ??= create(pb.SamplingParamsSchema));
  for (;;) {
    const attempt = new AbortController();
    const signal = AbortSignal.any([options.signal, attempt.signal]);
    let isFinished = false;
    try {
      for await (const piece of client.generateStream(request, { ...options, signal })) {
        if (piece.seed !== undefined) { // only the first message has these
          sampling.seed = piece.seed;
          request.fingerprint = piece.fingerprint;
          request.requestId = piece.requestId;
        }
        request.resumeTokenIds.push(...piece.delta!.tokenIds);
        request.resumeReceipt = piece.receipt; // so that a retry is not charged again
        isFinished = piece.delta!.finishReason !== pb.FinishReason.UNSPECIFIED;
        yield piece.delta!;
      }
      if (isFinished) return;
      throw new ConnectError("the stream ended before its answer", Code.Unavailable);
    } catch (thrown) {
      if (isFinished) return; // the answer is whole, however the stream ends
      // A killed router and the caller's own abort both give Canceled. Only the signal tells which.
      options.signal.throwIfAborted();
      const error = ConnectError.from(thrown);
      const delay = retryDelay(error);
      if (delay === undefined) throw error;
      const progress = `${request.resumeTokenIds.length} tokens, with seed ${sampling.seed ?? 0}`;
      console.error(`${describe(error)}; retrying after ${progress}`);
      await sleep(delay, options.signal);
    } finally {
      attempt.abort(); // stops the model's work if the caller leaves its loop early
    }
  }
}

// Returns milliseconds, or undefined if another attempt would not help.
function retryDelay(error: ConnectError): number | undefined {
  const asked = error.findDetails(RetryInfoSchema)[0]?.retryDelay;
  if (asked) return Number(asked.seconds) * 1000 + asked.nanos / 1e6;
  const [info] = error.findDetails(ErrorInfoSchema); // only the server's own errors have one
  const isRetryable = info ? info.reason === "UNAVAILABLE" : CONNECTION_LOST.includes(error.code);
  // The delay is random, so that the clients of a dead router do not all come back at once.
  return isRetryable ? 500 + 500 * Math.random() : undefined;
}

async function sleep(milliseconds: number, signal: AbortSignal): Promise<void> {
  await new Promise<void>((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", wake);
      resolve();
    };
    const timer = setTimeout(wake, milliseconds);
    signal.addEventListener("abort", wake);
  });
  signal.throwIfAborted();
}

// Starts with nanoserve's reason, such as PROMPT_TOO_LONG, or the status code if the transport failed.
export function describe(error: ConnectError): string {
  const [info] = error.findDetails(ErrorInfoSchema);
  const field = error.findDetails(BadRequestSchema)[0]?.fieldViolations[0].field;
  let text = `${info?.reason ?? Code[error.code]}: ${error.rawMessage}`;
  if (info?.metadata.limit) text += ` [limit ${info.metadata.limit}]`;
  if (field) text += ` [field ${field}]`;
  return text;
}
