"""Runs every benchmark briefly, on a tiny model, and checks that it prints its figures."""

import random
import re
import shlex
import sys
import zipfile
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from benchmarks import compare
from benchmarks.gpu import wheels
from benchmarks.peers.servers import PORT, serve_peer
from tests.support.checkpoints import edit_json, save_benchmark_checkpoint
from tests.support.gguf_files import TinyGguf
from tests.support.local import ROOT, run
from tests.support.pooling_models import save_encoder

# For each entry point: its flags, and then text that it must print. In that text, # is a number.
BRIEF_RUNS = {
    "architectures": (
        "llama gemma3 mamba --keep {folder}",
        "llama equal (native): largest error #",
        "mamba refused: model 'mamba'",
        "2 equal, 1 refused, 0 differs, 0 crashed, 0 no checkpoint",
        "1 image-text architectures",
    ),
    "chaos": (
        "--model {model} --setups plain --faults 1 --cold --results {folder}",
        "1 faults: # answers, 0 failed or changed, 0 blocks leaked",
        "every stream resumed after median # s",
    ),
    "compare commit": (
        "--model {model} --python {python} --workloads single --rounds 2 --num-threads 1",
        "tokens/s; # (# to #) times other",
    ),
    "compare gaps": ("--model {model} --workloads single --rounds 1", "tokens/s; # times no limit"),
    "compare implementations": (
        "--model {model} --workloads single --rounds 1",
        "tokens/s; # times native",
    ),
    "compare kernels": (
        "--parts threads --long-model {model} --context 300 --rounds 1",
        "one stream after 300 tokens",
        "tokens/s; # times 1 thread",
    ),
    "compare lora": ("--model {model} --rounds 1", "tokens/s; # times base"),
    "compare margins": (
        "--model {model} --workloads single --rounds 1",
        "tokens/s; # times LLM",
        "tokens/s; # times cluster",
    ),
    "compare profiler": (
        "--model {model} --rounds 2",
        "off: # us a step, #% of this model's # ms",
        "on: # us a step",
    ),
    "compare ranks": ("--model {model} --workload single --rounds 1", "tokens/s; # times one rank"),
    "compare sharing": (
        "--model {model} --seconds 0.2 --rounds 1",
        "chat tokens/s: # (# to #) alone; # (# to #) times that together",
        "embedded texts/s: # (# to #) alone",
    ),
    "compare speculation": (
        "--model {model} --drafters ngram --cases schema prefix --rounds 1",
        "schema: median",
        "prefix: median",
        "tokens/s; # times no speculation",
    ),
    "compare structured": (
        "--model {model} --answers 10 --rounds 1",
        "tokens/s; # times free",
        "# of 10 answers finished, all valid",
    ),
    "efficiency": (
        "--model {model} --bits 8 --rounds 1",
        "reads at # (# to #)% of the bandwidth",
        "multiplies at # (# to #)% of the multiply rate",
        "peak memory # MiB",
    ),
    "host": (
        "--model {model} --streams 2 --steps 50 --real-steps 5 --rounds 1",
        "2 stream(s): # ms a step, # tokens/s; processor ms a step: worker #, scheduler #",
        "outside its kernels: # (# to #) ms",
    ),
    "hybrids": (
        "--chat-models {model} --chats 1 --turns 2 --requests 2 --length 4096 --cache-gib 4",
        "4 GiB hold # sequences of 4,096 tokens, # times the # without",
        "chat that drops reasoning: #% of the prompts' tokens cached",
    ),
    "inner_loops": (
        "",
        "Int8Microkernel<Int8Format, 3, 2>: # instructions, 48 multiply, 12 rescale",
    ),
    "long": (
        "--model {model} --memory-tokens 500 --prompt-tokens 2000",
        "500 tokens: # MiB of KV, and at most # MiB more",
        "no limit: the prompt took # s, # times as long as alone; gap median # ms",
        "slowest short chat # ms, and # ms without the stream",
    ),
    "neighbours": (
        "shares-decode header --seconds 0.3",
        "1 to #: # and # tokens/s",
        "# times: # ms (longest #) against # ms (longest #)",
        "memory met # MiB",
        "the noisy key's calls: 100 still open",
        "# of 2 cases met every target",
    ),
    "quantization": (
        "README.md --model {model} --windows 1 --variants 16-bit int8+int8-kv int4",
        "255 tokens are scored",
        "int4 perplexity # (#% ± #%); top-1 agreement #%; weights # MiB (#%); # times the KV",
    ),
    "relay": (
        "--tokens-per-second 3000 --seconds 1 --warm-up-seconds 1 --rounds 1",
        "gRPC: # tokens/s in # messages/s",
        "HTTP: # tokens/s in # messages/s",
    ),
    "replicas": (
        "--users 4 --chats-per-user 1 --replicas 2 --step-seconds 0.01",
        "hit rate #% against #%",
        "the busiest replica had # times the mean load",
    ),
    "scale": (
        "--model {model} --waiting 40 --streams --rounds 1",
        "40 waiting: # s; each costs the router # ms and # KiB, the scheduler # ms and # KiB",
        "beside a client that never reads: mean gap # ms",
    ),
    "scheduling": ("--quick --plot {folder}/scheduling.svg", "# times idle", "# ms a step"),
    "soak": (
        "--model {model} --minutes 0.1 --periods 1 --ramp-seconds 1",
        "#% of the peak in all",
        "0 blocks leaked",
    ),
    "step_cost": ("--model {model} --quick", "# s, simulated # s"),
}

# These entry points are run by the test that is named.
LATENCY_TEST = "benchmarks/test_entry_points.py::test_latency_runs_against_the_openvino_server"
THROUGHPUT_TEST = "benchmarks/test_throughput.py::test_throughput_runs_against_a_url"
GPU_TIMINGS_TEST = "gpu/test_check.py::test_every_timed_line_is_reported"
OWN_TESTS = {
    "chart": THROUGHPUT_TEST,
    "embeddings": "benchmarks/test_entry_points.py::test_embeddings_are_compared_with_the_peers",
    "gpu.check": "gpu/test_check.py::test_without_a_gpu_it_says_so",
    "gpu.experts": "gpu/test_check.py::test_experts_are_timed_in_each_form",
    "gpu.hybrids": "gpu/test_check.py::test_the_layers_of_hybrid_models_are_timed",
    "gpu.kernels": GPU_TIMINGS_TEST,
    "gpu.linear": GPU_TIMINGS_TEST,
    "gpu.models": GPU_TIMINGS_TEST,
    "gpu.peer": GPU_TIMINGS_TEST,
    "gpu.wheels": "benchmarks/test_entry_points.py::test_gpu_wheels_are_fetched",
    "faults.server": "e2e/test_recovery.py::test_chaos",
    "latency": LATENCY_TEST,
    "support.null_worker": "benchmarks/test_entry_points.py::test_it_prints_its_figures",
    "peers.serve_openvino": LATENCY_TEST,
    "peers.serve_transformers": THROUGHPUT_TEST,
    "throughput": THROUGHPUT_TEST,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark-model")
    save_benchmark_checkpoint(folder)
    edit_json(folder / "config.json", max_position_embeddings=8192)
    return folder


def entry_points():
    """Lists the modules that can be run, with `compare` replaced by its cases."""
    names = {f"compare {case}" for case in compare.CASES}
    for path in (ROOT / "benchmarks").rglob("*.py"):
        if 'if __name__ == "__main__":' in path.read_text():
            parts = path.relative_to(ROOT / "benchmarks").with_suffix("").parts
            names.add(".".join(parts).removesuffix(".__main__"))
    return names - {"compare"}


def run_benchmark(name, *flags):
    module, *case = name.split()
    return run(sys.executable, "-m", f"benchmarks.{module}", *case, *flags, cwd=ROOT)


def assert_printed(output, *expected_texts):
    single_spaced = re.sub(" +", " ", output)
    for text in expected_texts:
        pattern = r"[-+]?\d[\d,.]*".join(re.escape(piece) for piece in text.split("#"))
        assert re.search(pattern, single_spaced), f"{text!r} is not in:\n{output}"


def test_every_entry_point_has_a_test():
    assert entry_points() == BRIEF_RUNS.keys() | OWN_TESTS.keys()
    for test in OWN_TESTS.values():
        file, function = test.split("::")
        assert f"def {function}" in (ROOT / "tests" / file).read_text()


def test_the_benchmarks_have_no_import_circle():
    imports = {}
    for path in (ROOT / "benchmarks").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        imports[module] = set()
        for source, name in re.findall(r"from (benchmarks\S*) import (\w*)", path.read_text()):
            imports[module] |= {source, f"{source}.{name}"}
    TopologicalSorter(imports).prepare()  # It raises CycleError for a circle.


def test_the_help_of_compare_lists_every_case():
    assert re.findall(r"^  (\w+) ", compare.__doc__, re.MULTILINE) == compare.CASES


@pytest.mark.slow
@pytest.mark.parametrize("name", BRIEF_RUNS)
def test_it_prints_its_figures(name, model, tmp_path):
    flags, *expected_texts = BRIEF_RUNS[name]
    values = {"model": model, "python": sys.executable, "folder": tmp_path}
    words = [word.format(**values) for word in shlex.split(flags)]
    assert_printed(run_benchmark(name, *words), *expected_texts)


@pytest.mark.slow
def test_latency_runs_against_the_openvino_server(model):
    double = Path(__file__).with_name("openvino_double.py")
    with serve_peer(sys.executable, double, PORT, model, "max_num_batched_tokens=512") as peer:
        other = "--peers", "--url", "theirs", peer.stream.url
        output = run_benchmark("latency", "--model", model, "--rounds", 1, *other)
    assert_printed(
        output,
        "theirs does # tokens/s; # requests/s",
        "nanoserve first_token_ms p50 # (# to #); p99 #",
        "theirs token_gap_ms p50 # (# to #); p99 #",
    )


@pytest.mark.slow
def test_quantization_scores_the_same_tokens_as_llama_cpp(tmp_path):
    tiny = TinyGguf(tmp_path / "model")
    text = tmp_path / "text"
    text.write_text("".join(random.Random(0).choices("abcdefgh \n", k=1200)))
    files = "--gguf", tiny.save(tmp_path / "model.gguf"), "--llama-perplexity", "llama-perplexity"
    variants = "--variants", "16-bit", "calibrated", "Q4_K_M", "llama.cpp"
    flags = "--model", tiny.expanded, "--windows", 2, *files, *variants
    output = run_benchmark("quantization", text, *flags)
    assert_printed(output, "calibrated perplexity # (#% ± #%)", "llama.cpp perplexity #; file")
    assert abs(float(re.search("on the same file differs by (.*)%", output)[1])) < 0.5


@pytest.mark.slow
def test_embeddings_are_compared_with_the_peers(tmp_path):
    flags = "--texts", 12, "--rounds", 1, "--servers", "fp32"
    output = run_benchmark("embeddings", "--model", save_encoder(tmp_path), *flags)
    assert_printed(
        output,
        "nanoserve LLM, int8 # (# to #) texts/s; # times",
        "nanoserve server, fp32 # (# to #) texts/s; # times",
        "nanoserve LLM, int8 largest difference #; cosine mean #, worst #; top-10 agreement #%",
    )
    differences = re.findall(r"fp32 +largest difference ([\d.]+)", output)
    assert len(differences) == 3
    assert max(map(float, differences)) < 1e-4


@pytest.mark.slow
def test_gpu_wheels_are_fetched(tmp_path, monkeypatch, capsys):
    """pip takes one made-up package from a folder, so the test needs no network."""
    wheel_name = "example-1-py3-none-manylinux_2_28_x86_64.whl"
    with zipfile.ZipFile(tmp_path / wheel_name, "w") as wheel:
        metadata = "Metadata-Version: 2.1\nName: example\nVersion: 1\n"
        wheel.writestr("example-1.dist-info/METADATA", metadata)
        wheel.writestr("example-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr(wheels, "requirements", lambda: ["example"])
    monkeypatch.setattr(wheels, "WHEELS", tmp_path / "fetched")
    monkeypatch.setattr(sys, "argv", ["wheels"])
    wheels.main()
    assert [path.name for path in wheels.WHEELS.iterdir()] == [wheel_name]
    assert_printed(capsys.readouterr().out, "holds # MiB of wheels for Python 3.12")
