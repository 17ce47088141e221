// Usage: Client ADDRESS MESSAGE SECONDS

import com.google.protobuf.Any;
import com.google.rpc.ErrorInfo;
import io.grpc.Context;
import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import io.grpc.StatusRuntimeException;
import io.grpc.protobuf.StatusProto;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import nanoserve.v1.Chat;
import nanoserve.v1.Choice;
import nanoserve.v1.GenerateRequest;
import nanoserve.v1.InferenceServiceGrpc;
import nanoserve.v1.Message;
import nanoserve.v1.SamplingParams;

public class Client {
  static final int ENOUGH_TOKENS = 200;

  // gRPC retries a call that was refused, after the wait that the server asks for.
  static final Map<String, ?> RETRIES = Map.of("methodConfig", List.of(Map.of(
      "name", List.of(Map.of("service", InferenceServiceGrpc.SERVICE_NAME)),
      "retryPolicy", Map.of(
          "maxAttempts", 5.0, "initialBackoff", "0.2s", "maxBackoff", "5s", "backoffMultiplier", 2.0,
          "retryableStatusCodes", List.of("UNAVAILABLE", "RESOURCE_EXHAUSTED")))));

  static void stream(ManagedChannel channel, String message, long seconds) {
    var request = GenerateRequest.newBuilder()
        .setChat(Chat.newBuilder().addMessages(Message.newBuilder().setRole("user").setContent(message)))
        .setSampling(SamplingParams.newBuilder().setTemperature(0))
        .build();
    var pieces = InferenceServiceGrpc.newBlockingStub(channel)
        .withDeadlineAfter(seconds, TimeUnit.SECONDS)
        .generateStream(request);
    for (int tokens = 0; tokens < ENOUGH_TOKENS && pieces.hasNext(); ) {
      Choice delta = pieces.next().getDelta();
      System.out.print(delta.getText());
      System.out.flush();
      tokens += delta.getTokenIdsCount();
    }
  }

  // Returns nanoserve's reason, such as PROMPT_TOO_LONG, or the status code if gRPC itself failed.
  static String reason(StatusRuntimeException failure) throws Exception {
    for (Any detail : StatusProto.fromThrowable(failure).getDetailsList()) {
      if (detail.is(ErrorInfo.class)) return detail.unpack(ErrorInfo.class).getReason();
    }
    return failure.getStatus().getCode().name();
  }

  public static void main(String[] args) throws Exception {
    ManagedChannel channel = ManagedChannelBuilder.forTarget(args[0])
        .usePlaintext().defaultServiceConfig(RETRIES).enableRetry().build();
    // Closing the context cancels the call, which stops the model's work.
    try (var context = Context.current().withCancellation()) {
      context.run(() -> stream(channel, args[1], Long.parseLong(args[2])));
    } catch (StatusRuntimeException failure) {
      System.err.println(reason(failure) + ": " + failure.getStatus().getDescription());
      System.exit(1);
    } finally {
      channel.shutdown();
    }
  }
}
