"""The commands and their flags. Settings' flags are generated from their declarations."""

import argparse
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from nanoserve.bench.workloads import MAX_IN_FLIGHT, SHAPES
from nanoserve.common.config.setting_spec import Reader, Spec
from nanoserve.common.config.settings import ALIASES, SPECS, Settings, specs_for
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote, suggestion

DEFAULT_SERVER = f"{Settings.host}:{Settings.grpc_port}"
QUANTIZE_SETTINGS = "revision", "device", "dtype", "num_threads"

SERVICES: dict[Reader, str] = {
    "serve": "Serve a model: start a router, a scheduler and workers on this machine.",
    "router": "Run only the router, which clients call.",
    "scheduler": "Run only the scheduler.",
    "worker": "Run only one worker.",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # Abbreviations would stop working as flags are added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise NanoserveError(Reason.INVALID_SETTING, first_line(Exception(message)))

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        for word in sorted(unknown, key=lambda word: not word.startswith("--")):
            flag = word.partition("=")[0]  # its value may be a secret
            hint = suggestion(flag, self._option_string_actions)
            self.error(f"{self.prog} does not take {quote(flag)}{hint}")
        return parsed, unknown


class _PrintVersion(argparse.Action):
    """Looks the version up only when asked, because a checkout that is not installed has none."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        print(version("nanoserve"))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="nanoserve", description="A small, fast LLM inference service.")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="Print the version.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    for name, summary in SERVICES.items():
        service = commands.add_parser(name, help=summary, description=summary)
        if model := specs_for(name).get("model"):
            service.add_argument("model_argument", nargs="?", metavar="MODEL", help=model.help)
        _add_settings(service, specs_for(name))
        if name != "serve":
            service.add_argument("--heartbeat-fd", type=int, help=argparse.SUPPRESS)
            service.add_argument("--private-folder", help=argparse.SUPPRESS)

    summary = "Continue a prompt."
    generate = commands.add_parser("generate", help=summary, description=summary)
    generate.add_argument("prompt", nargs="?", help="Default: standard input.")
    _add_sampling_flags(generate)
    _add_client_flags(generate)

    summary = "Talk to a model."
    chat = commands.add_parser("chat", help=summary, description=summary)
    chat.add_argument(
        "prompt", nargs="?", help="One message. Default: a message for each line read."
    )
    chat.add_argument("--system", help="The system message.")
    _add_sampling_flags(chat)
    _add_client_flags(chat)

    summary = "Answer a file of requests. Run it again to go on after an interruption."
    batch = commands.add_parser("batch", help=summary, description=summary)
    batch.add_argument(
        "input",
        type=Path,
        metavar="IN.jsonl",
        help="OpenAI's batch lines, or plain request bodies.",
    )
    batch.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.jsonl")
    batch.add_argument(
        "--concurrency", type=int, default=256, metavar="N", help="Lines at once. Default: 256."
    )
    batch.add_argument(
        "--priority",
        type=int,
        default=1000,
        metavar="N",
        help="For lines that have none. Default: 1000, so that other requests go first.",
    )
    _add_client_flags(batch)

    summary = "Measure a server's throughput and latency: this project's, or any with OpenAI's API."
    _add_bench_flags(commands.add_parser("bench", help=summary, description=summary))

    summary = "Show where a running server spends its time."
    profile = commands.add_parser("profile", help=summary, description=summary)
    profile.add_argument(
        "--seconds",
        type=float,
        default=10,
        metavar="N",
        help="How long to record; 0 for what the server's --profile has recorded. Default: 10.",
    )
    profile.add_argument(
        "-o", "--output", type=Path, metavar="TRACE.json", help="Write a timeline for Perfetto."
    )
    profile.add_argument(
        "--server", metavar="ADDRESS", default=DEFAULT_SERVER, help=f"Default: {DEFAULT_SERVER}."
    )
    profile.add_argument("--admin-key", help="Default: the variable NANOSERVE_ADMIN_KEY.")
    _add_tls_flags(profile)

    summary = "Write an int8 copy of a model, and report what that costs in accuracy."
    _add_quantize_flags(commands.add_parser("quantize", help=summary, description=summary))
    return parser


def given_settings(arguments: argparse.Namespace, reader: Reader) -> dict[str, object]:
    given = {name: getattr(arguments, name) for name in specs_for(reader)}
    if model := getattr(arguments, "model_argument", None):
        if given["model"]:
            raise NanoserveError(Reason.INVALID_SETTING, "the model is given twice")
        given["model"] = model
    return {name: value for name, value in given.items() if value is not None}


def _add_client_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--server",
        metavar="ADDRESS",
        help=f"Used unless --model is given. Default: {DEFAULT_SERVER}.",
    )
    parser.add_argument(
        "--api-key", help="Default, for --server only: the variable NANOSERVE_API_KEY."
    )
    _add_tls_flags(parser)
    _add_settings(parser, specs_for("llm"), title="settings, to run a model for this command alone")


def _add_bench_flags(parser: argparse.ArgumentParser) -> None:
    shape = parser.add_argument_group("workload (the other flags change parts of the named one)")
    shape.add_argument("--workload", choices=SHAPES, default="mixed", help="Default: mixed.")
    shape.add_argument("--requests", type=int, metavar="N", help="For each load.")
    shape.add_argument("--input-tokens", metavar="N[-N]", help="A count, or a range to draw from.")
    shape.add_argument("--output-tokens", metavar="N[-N]")
    shape.add_argument(
        "--shared-tokens", type=int, metavar="N", help="A prefix that the server has seen before."
    )
    shape.add_argument("--temperature", type=float, default=0, help="Default: 0.")
    shape.add_argument("--top-p", type=float, default=1, help="Default: 1.")
    shape.add_argument(
        "--seed", type=int, help="For the prompts. Default: a new one, which no cache has seen."
    )
    loads = parser.add_argument_group("load (each value is one run)").add_mutually_exclusive_group()
    text = f"Requests in flight. Default: {MAX_IN_FLIGHT}."
    loads.add_argument(
        "--concurrency", type=int, nargs="+", action="extend", metavar="N", help=text
    )
    text = "Requests a second, at Poisson times, however many are in flight."
    loads.add_argument("--rate", type=float, nargs="+", action="extend", metavar="N", help=text)
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.json", help="Write every figure.")
    parser.add_argument(
        "--plot", type=Path, metavar="OUT.svg", help="Draw latency against throughput."
    )
    parser.add_argument("--url", help="An OpenAI-style server, such as http://127.0.0.1:8000/v1.")
    parser.add_argument(
        "--name", default="", help="The model or adapter to ask for. Default: the server's first."
    )
    _add_client_flags(parser)


def _add_quantize_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=SPECS["model"].help)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="A new or an empty folder."
    )
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="Plain text like what the model will read. Default: text that the model writes.",
    )
    parser.add_argument(
        "--keep",
        type=float,
        default=0.1,
        metavar="SHARE",
        help="The most of the weights to leave unrounded, in sensitive layers. Default: 0.1.",
    )
    for purpose, count in ("calibration", 1024), ("evaluation", 4096):
        text = f"Default: {count}."
        parser.add_argument(f"--{purpose}-tokens", type=int, default=count, metavar="N", help=text)
    _add_settings(parser, {name: SPECS[name] for name in QUANTIZE_SETTINGS})


def _add_tls_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tls", action="store_true", help="Reach --server over TLS.")
    parser.add_argument("--tls-ca", metavar="FILE", help="Trust this authority; implies --tls.")
    parser.add_argument("--tls-cert", metavar="FILE", help="This client's certificate.")
    parser.add_argument("--tls-key", metavar="FILE", help="That certificate's key.")


def _add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--adapter", default="", metavar="NAME", help="A LoRA adapter in lora_dir.")
    sampling = parser.add_argument_group("sampling (by default, as the model's files say)")
    sampling.add_argument("--max-tokens", type=int, help="Default: the rest of the context.")
    sampling.add_argument("--temperature", type=float, help="0 always takes the likeliest token.")
    sampling.add_argument("--top-p", type=float)
    sampling.add_argument("--top-k", type=int)
    sampling.add_argument("--min-p", type=float)
    sampling.add_argument("--seed", type=int)
    sampling.add_argument("--stop", action="append", help="A stop string; may be repeated.")
    sampling.add_argument("--ignore-eos", action="store_true")
    for penalty in "presence", "frequency", "repetition":
        sampling.add_argument(f"--{penalty}-penalty", type=float)
    sampling.add_argument("--min-tokens", type=int)
    sampling.add_argument("--json-schema", metavar="JSON", help="'{}' allows any JSON.")
    sampling.add_argument("--regex")
    sampling.add_argument("--choice", action="append", help="An allowed answer; may be repeated.")


def _add_settings(
    parser: argparse.ArgumentParser, specs: dict[str, Spec], title: str = "settings"
) -> None:
    group = parser.add_argument_group(f"{title} (also NANOSERVE_* variables)")
    for name, spec in specs.items():
        names = [name, *(alias for alias, target in ALIASES.items() if target == name)]
        flags = [f"--{each.replace('_', '-')}" for each in names]
        if spec.kind is bool:
            group.add_argument(*flags, action=argparse.BooleanOptionalAction, help=spec.help)
            continue
        default = getattr(Settings, name)
        text = f"{spec.help} Default: {default}." if default not in (None, "") else spec.help
        metavar = "|".join(map(str, spec.choices)) or ("TEXT" if spec.kind is str else "N")
        group.add_argument(*flags, metavar=metavar, help=text)
