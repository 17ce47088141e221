"""A client of Connect and gRPC-Web, made of the Connect project's own library."""

from functools import partial

import pytest
from connectrpc.client import ConnectClientSync
from connectrpc.compat import google_protobuf_binary_codec, google_protobuf_json_codec
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from connectrpc.protocol import ProtocolType

from nanoserve.protos import inference_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]
PROTOCOLS = {
    "connect": (ProtocolType.CONNECT, google_protobuf_binary_codec()),
    "connect-json": (ProtocolType.CONNECT, google_protobuf_json_codec()),
    "grpc-web": (ProtocolType.GRPC_WEB, google_protobuf_binary_codec()),
}


class ConnectStub:
    """Has a method for each of the service's, as gRPC's stub does. It gzips its requests."""

    def __init__(self, server, protocol="connect", key=None, **options):
        protocol_type, codec = PROTOCOLS[protocol]
        self._client = ConnectClientSync(
            server.http, protocol=protocol_type, codec=codec, **options
        )
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        for method in SERVICE.methods:
            setattr(self, method.name, partial(self._call, method))

    def _call(self, method, request, headers=None, timeout_ms=None):
        is_stream = method.server_streaming
        info = MethodInfo(
            name=method.name,
            service_name=SERVICE.full_name,
            input=type(request),
            output=getattr(pb, method.output_type.name),
            idempotency_level=IdempotencyLevel.UNKNOWN,
            stream_type=StreamType.SERVER_STREAM if is_stream else StreamType.UNARY,
        )
        execute = self._client.execute_server_stream if is_stream else self._client.execute_unary
        headers = self._headers | (headers or {})
        return execute(request=request, method=info, headers=headers, timeout_ms=timeout_ms)


def connect_refusal(call, *arguments, **options):
    """Returns the error of a call that must fail. It reads a stream to its end."""
    with pytest.raises(ConnectError) as caught:
        list(call(*arguments, **options))
    return caught.value


def detail_of(error, detail_type):
    [found] = [each for each in error.details if each.type_name == detail_type.DESCRIPTOR.full_name]
    return detail_type.FromString(found.message_bytes)
