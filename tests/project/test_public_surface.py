"""Holds everything that the user docs name, so that a redesign cannot change it by accident.

public_surface.txt has a line for each name, signature, flag, variable, route and proto
field. To add to it, run `python -m tests.project.test_public_surface`. A line that changes or goes
breaks users' programs, and needs an upgrade step in CHANGELOG.md.
"""

import argparse
import inspect
import re
from dataclasses import is_dataclass
from pathlib import Path
from typing import is_typeddict
from unittest.mock import Mock

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

import nanoserve
from nanoserve import modeling
from nanoserve.cli.parser import build_parser
from nanoserve.common.config.settings import VARIABLES, Settings
from nanoserve.common.errors import Reason
from nanoserve.profiler import Profiler
from nanoserve.protos import admin_pb2, inference_pb2
from nanoserve.router.api.anthropic.requests import MESSAGES_FIELDS
from nanoserve.router.api.http_routes import http_app
from nanoserve.router.api.openai.requests import known_fields
from nanoserve.router.api.pooling_routes import EMBEDDING_FIELDS, RERANK_FIELDS
from nanoserve.router.api.responses.requests import RESPONSES_FIELDS

RECORD = Path(__file__).with_name("public_surface.txt")

# Of these classes the docs show only some members, and the rest are private.
PUBLIC_FIELDS = {
    "Batch": ("token_ids", "positions"),
    "ModelConfig": (
        *("vocab_size", "hidden_size", "intermediate_size", "num_layers", "num_heads"),
        *("num_kv_heads", "head_size", "max_positions", "norm_epsilon", "tied_embeddings"),
        *("dtype", "extra"),
    ),
    "PagedAttention": ("parts", "config", "layer"),
    "Parts": (),
}
PUBLIC_METHODS = {
    "Batch": (),
    "Chat": (),
    "EmbeddingRequestOutput": ("outputs",),
    "ModelConfig": (),
    "Parts": ("has", "ignore", "shard", "tensor"),
    "Vocabulary": ("embed", "logits"),
    "RankedDocument": (),
    "SamplingParams": (),
}


def signature(function, only=None):
    """The parameters' names, kinds and defaults, without their types."""
    parameters = [
        each.replace(annotation=each.empty)
        for name, each in inspect.signature(function).parameters.items()
        if name != "self" and name[0] != "_" and (only is None or name in only)
    ]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def class_lines(name, cls):
    if is_typeddict(cls):
        yield f"python {name}(*, {', '.join(cls.__annotations__)})"
        return
    yield f"python {name}{signature(cls, PUBLIC_FIELDS.get(name))}"
    for member in PUBLIC_METHODS.get(name, dir(cls)):
        is_special = member in ("__call__", "__enter__", "__aenter__", "__getitem__")
        is_inherited = hasattr(Exception, member) and not is_special
        if (member[0] == "_" and not is_special) or is_inherited:
            continue
        value = getattr(cls, member)
        if inspect.isfunction(value):
            yield f"python {name}.{member}{signature(value)}"
        elif isinstance(value, property) or not is_dataclass(cls):
            yield f"python {name}.{member}"


def python_lines():
    for module in nanoserve, modeling:
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                yield from class_lines(name, value)
            else:
                yield f"python {name}{signature(value)}"
    yield from (line for line in class_lines("llm.profiler", Profiler) if ".profiler." in line)


def command_lines():
    commands = build_parser()._subparsers._group_actions[0].choices
    for command, parser in commands.items():
        words = [
            "|".join(action.option_strings) or action.metavar or action.dest
            for action in parser._actions
            if action.help != argparse.SUPPRESS
        ]
        yield from (f"command {command} {word}" for word in words)
    yield from (f"variable {name}" for name in VARIABLES)


def http_lines():
    for route in http_app(bool, Mock(), Settings(enable_tokenizer_info_endpoint=True)).routes:
        yield f"http {min(route.methods)} {route.path_format}"
    yield from (f"http chat field {name}" for name in known_fields(True))
    yield from (f"http completion field {name}" for name in known_fields(False))
    yield from (f"http embedding field {name}" for name in EMBEDDING_FIELDS)
    yield from (f"http rerank field {name}" for name in RERANK_FIELDS)
    yield from (f"http responses field {name}" for name in RESPONSES_FIELDS)
    yield from (f"http messages field {name}" for name in MESSAGES_FIELDS)
    yield from (f"reason {each} {each.status} {each.http_status}" for each in Reason)


def proto_lines():
    for module in inference_pb2, admin_pb2:
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for service in file.service:
            for call in service.method:
                stream = "stream " if call.server_streaming else ""
                types = f"({call.input_type}) {stream}{call.output_type}"
                yield f"proto {file.package}.{service.name}/{call.name}{types}"
        for message in file.message_type:
            for field in message.field:
                kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
                label = "repeated " if field.label == field.LABEL_REPEATED else ""
                label += "optional " if field.proto3_optional else ""
                yield f"proto {message.name}.{field.name} = {field.number} {label}{kind}"
        for enum in file.enum_type:
            yield from (f"proto {enum.name}.{each.name} = {each.number}" for each in enum.value)


def surface():
    return sorted([*python_lines(), *command_lines(), *http_lines(), *proto_lines()])


def test_the_public_surface_is_as_recorded():
    recorded, current = set(RECORD.read_text().splitlines()), set(surface())
    assert sorted(recorded - current) == [], "these have changed or gone"
    assert sorted(current - recorded) == [], "these are new, and must be recorded"


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n")
