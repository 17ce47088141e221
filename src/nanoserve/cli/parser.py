"""The commands and their flags. The flags for settings are generated from Settings' fields."""

import argparse
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from nanoserve.bench.workloads import MAX_IN_FLIGHT, SHAPES
from nanoserve.cli.flag_parser import FlagParser
from nanoserve.cli.setting_flags import add_setting_flags
from nanoserve.common.config.setting_checks import Component
from nanoserve.common.config.settings import SPECS, Settings, specs_for

DEFAULT_SERVER = f"{Settings.host}:{Settings.grpc_port}"
QUANTIZE_SETTINGS = "revision", "device", "dtype", "num_threads"
# The defaults of `nanoserve quantize` that depend on --bits.
QUANTIZE_DEFAULTS = {
    8: {"keep": 0.1, "calibration_tokens": 1024},
    4: {"keep": 0.05, "calibration_tokens": 16384},
}

# The commands that run services, with their help texts.
SERVICES: dict[Component, str] = {
    "serve": "Serve models on this machine: start a router, and their schedulers and workers.",
    "router": "Run only the router, which clients call.",
    "scheduler": "Run only the scheduler.",
    "worker": "Run only a worker, or with --node-rank all the workers of this host.",
}


class _PrintVersion(argparse.Action):
    """Looks the version up only when asked, because a checkout that is not installed has none."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        print(version("nanoserve"))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = FlagParser(prog="nanoserve", description="A small, fast LLM inference service.")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="Print the version.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    for service, summary in SERVICES.items():
        _add_service_flags(command(service, summary), service)
    _add_generate_flags(command("generate", "Generate the continuation of a prompt."))
    _add_chat_flags(command("chat", "Chat with a model."))
    _add_batch_flags(
        command("batch", "Answer a file of requests. Run it again to resume, or to redo failures.")
    )
    _add_bench_flags(
        command("bench", "Measure the throughput and latency of this or any OpenAI-style server.")
    )
    _add_profile_flags(command("profile", "Show where a running server spends its time."))
    _add_quantize_flags(
        command("quantize", "Write an 8-bit or 4-bit copy of a model, and report its accuracy.")
    )
    return parser


def _add_service_flags(parser: argparse.ArgumentParser, service: Component) -> None:
    specs = specs_for(service)
    if "models" in specs:
        help_text = (
            f"{specs['model'].help} Name several to serve them behind one address. Settings for "
            "one of them follow its name, as in OWNER/REPO,dtype=float32,revision=v2."
        )
        parser.add_argument("model_argument", nargs="*", metavar="MODEL", help=help_text)
    elif "model" in specs:
        parser.add_argument("model_argument", nargs="?", metavar="MODEL", help=specs["model"].help)
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="A YAML file with a line NAME: VALUE for each flag. Flags override it, and it "
        "overrides variables.",
    )
    add_setting_flags(parser, specs, takes_lists=True)
    if service != "serve":
        # A supervisor passes these hidden flags to its children.
        parser.add_argument("--heartbeat-fd", type=int, help=argparse.SUPPRESS)
        parser.add_argument("--private-folder", help=argparse.SUPPRESS)
        parser.add_argument("--router-index", type=int, help=argparse.SUPPRESS)
        parser.add_argument("--log-model", help=argparse.SUPPRESS)


def _add_generate_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_and_prompt(parser, "The text to continue. Default: standard input.")
    _add_sampling_flags(parser)
    _add_client_flags(parser)


def _add_model_and_prompt(parser: argparse.ArgumentParser, prompt_help: str) -> None:
    """A single word arrives as `model_word`, and `place_model_word` decides which it is."""
    model_help = "A model of the server, or else one to run for this command alone."
    model = parser.add_argument("model_word", metavar="[MODEL]", help=model_help)
    prompt = parser.add_argument("prompt", metavar="[PROMPT]", help=prompt_help)
    # With nargs="?", no flag could stand between the two.
    model.required = False
    prompt.required = False


def _add_chat_flags(parser: argparse.ArgumentParser) -> None:
    help_text = "A single message to send. Default: each line of standard input is a message."
    _add_model_and_prompt(parser, help_text)
    parser.add_argument("--system", help="The system message.")
    _add_sampling_flags(parser)
    _add_client_flags(parser)


def _add_batch_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input",
        type=Path,
        metavar="IN",
        help="The requests, as JSON Lines, a JSON array or CSV. Each is in OpenAI's batch format, "
        "is a plain request body, or holds the values for --prompt-template.",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT",
        help="The file for the results: a table if it ends in .csv or .tsv, or else JSON Lines. "
        "If it exists, only the lines that are missing, failed or were edited are run.",
    )
    parser.add_argument(
        "--prompt-template",
        metavar="TEXT",
        help="The user's message, in which {NAME} stands for a column or a key of the input.",
    )
    parser.add_argument(
        "--system", metavar="TEXT", help="The system message, which is a template too."
    )
    parser.add_argument(
        "--no-chat",
        dest="chat",
        action="store_false",
        help="Send the filled-in template as a plain prompt to continue, as a base model needs.",
    )
    parser.add_argument(
        "--defaults",
        default="{}",
        metavar="JSON",
        help="Request fields for the lines that do not set them. The sampling flags add to these.",
    )
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        help="The input's encoding, such as cp1252, if it is not UTF-8, UTF-16 or UTF-32.",
    )
    parser.add_argument(
        "--concurrency",
        type=int,
        default=256,
        metavar="N",
        help="The number of requests to keep in flight. Default: 256.",
    )
    parser.add_argument(
        "--priority",
        type=int,
        default=1000,
        metavar="N",
        help="The priority of lines that give none. Default: 1000, so other requests go first.",
    )
    _add_sampling_flags(parser)
    _add_client_flags(parser)


def _add_bench_flags(parser: argparse.ArgumentParser) -> None:
    _add_workload_flags(parser)
    loads = parser.add_argument_group("load (each value is one run)").add_mutually_exclusive_group()
    loads.add_argument(
        "--concurrency",
        type=int,
        nargs="+",
        action="extend",
        metavar="N",
        help=f"Keep this many requests in flight. Default: {MAX_IN_FLIGHT}.",
    )
    loads.add_argument(
        "--rate",
        type=float,
        nargs="+",
        action="extend",
        metavar="N",
        help="Send this many requests a second, with Poisson arrivals, however many are in flight.",
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="OUT.json", help="Write all the figures to this file."
    )
    parser.add_argument(
        "--plot", type=Path, metavar="OUT.svg", help="Plot latency against throughput to this file."
    )
    parser.add_argument(
        "--url",
        help="Measure an OpenAI-style HTTP server at this URL, such as http://127.0.0.1:8000/v1.",
    )
    parser.add_argument(
        "--name", default="", help="The model or adapter to request. Default: the server's first."
    )
    _add_client_flags(parser)


def _add_workload_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workload (the other flags override parts of it)").add_argument
    add("--workload", choices=SHAPES, default="mixed", help="A standard workload. Default: mixed.")
    add("--requests", type=int, metavar="N", help="The number of requests in each run.")
    add("--input-tokens", metavar="N[-N]", help="The length of a prompt, or a range of lengths.")
    add("--output-tokens", metavar="N[-N]", help="The length of an answer, or a range of lengths.")
    add(
        "--shared-tokens",
        type=int,
        metavar="N",
        help="The length of a prefix that all prompts share, and that is cached before the run.",
    )
    add("--temperature", type=float, default=0, help="The sampling temperature. Default: 0.")
    add("--top-p", type=float, default=1, help="The top-p of the requests. Default: 1.")
    add(
        "--seed",
        type=int,
        help="The seed for the random prompts. Default: a new one, so that no prompt is cached.",
    )


def _add_profile_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds",
        type=float,
        default=10,
        metavar="N",
        help="How long to record. 0 fetches what a server that was started with --profile has "
        "recorded so far. Default: 10.",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="TRACE.json",
        help="Write a timeline that ui.perfetto.dev can open.",
    )
    parser.add_argument(
        "--server",
        metavar="ADDRESS",
        default=DEFAULT_SERVER,
        help=f"The router's gRPC address. Default: {DEFAULT_SERVER}.",
    )
    parser.add_argument(
        "--name", default="", help="The model to profile. Default: the first that generates."
    )
    parser.add_argument(
        "--admin-key", help="The server's admin key. Default: the variable NANOSERVE_ADMIN_KEY."
    )
    _add_tls_flags(parser)


def _add_quantize_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=SPECS["model"].help)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="The folder to write the model to. It must be new or empty.",
    )
    parser.add_argument(
        "--bits",
        type=int,
        choices=sorted(QUANTIZE_DEFAULTS),
        default=8,
        help="The width of the quantized weights. 4 bits are calibrated with GPTQ. Default: 8.",
    )
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="Plain text that resembles your prompts. Default: text that the model generates.",
    )
    parser.add_argument(
        "--keep",
        type=float,
        metavar="SHARE",
        help="Leave the most sensitive layers unquantized, up to this fraction of the weights. "
        "With --bits 4, the most sensitive matrices keep 8 bits. "
        "Default: 0.1, or 0.05 with --bits 4, or 0 on the transformers back end.",
    )
    parser.add_argument(
        "--calibration-tokens",
        type=int,
        metavar="N",
        help="The number of tokens to calibrate on. Default: 1024, or 16384 with --bits 4.",
    )
    parser.add_argument(
        "--evaluation-tokens",
        type=int,
        default=4096,
        metavar="N",
        help="The number of tokens on which the result's accuracy is measured. Default: 4096.",
    )
    add_setting_flags(parser, {name: SPECS[name] for name in QUANTIZE_SETTINGS})


def _add_client_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--server",
        metavar="ADDRESS",
        help="The gRPC address of a running server. To run a model for this command alone, give "
        f"--model instead. Default: {DEFAULT_SERVER}.",
    )
    parser.add_argument(
        "--api-key",
        help="The API key to send. For --server, the default is the variable NANOSERVE_API_KEY.",
    )
    _add_tls_flags(parser)
    # For these commands, --seed belongs to their requests.
    specs = {name: spec for name, spec in specs_for("llm").items() if name != "seed"}
    add_setting_flags(parser, specs, title="settings, to run a model for this command alone")


def _add_tls_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tls", action="store_true", help="Connect to --server over TLS.")
    add("--tls-ca", metavar="FILE", help="Trust this certificate authority. Implies --tls.")
    add("--tls-cert", metavar="FILE", help="This client's certificate, for mutual TLS.")
    add("--tls-key", metavar="FILE", help="The private key of --tls-cert.")


def _add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--adapter", default="", metavar="NAME", help="Use this LoRA adapter.")
    parser.add_argument(
        "--name",
        dest="adapter",
        default="",
        metavar="NAME",
        help="The model to request, if the server has several. Default: the first that generates.",
    )
    add = parser.add_argument_group("sampling (defaults: generation_config.json)").add_argument
    add("--max-tokens", type=int, help="The longest answer. Default: the rest of the context.")
    add("--temperature", type=float, help="Higher is more random, and 0 is greedy decoding.")
    add("--top-p", type=float, help="Sample from the top tokens that add up to this probability.")
    add("--top-k", type=int, help="Sample from this many top tokens. 0 allows all.")
    add("--min-p", type=float, help="Drop tokens below this fraction of the top probability.")
    add("--seed", type=int, help="Makes sampling repeatable. Default: a random seed.")
    add("--stop", action="append", help="End the answer at this string. May be repeated.")
    add("--ignore-eos", action="store_true", help="Keep generating past end-of-sequence tokens.")
    add("--presence-penalty", type=float, help="Penalize each token of the answer so far, once.")
    add("--frequency-penalty", type=float, help="Penalize a token for each time it was generated.")
    add("--repetition-penalty", type=float, help="Above 1, penalize prompt and answer tokens.")
    add("--min-tokens", type=int, help="Do not stop before the answer has this many tokens.")
    add("--json-schema", metavar="JSON", help="Answer in JSON of this schema. '{}' allows any.")
    add("--regex", help="Answer with text that matches this regular expression.")
    add("--choice", action="append", help="An allowed answer. Repeat it for each alternative.")
