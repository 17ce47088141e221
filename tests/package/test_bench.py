"""`nanoserve bench`, and the load generator under it."""

import json
import statistics
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from nanoserve import NanoserveError
from nanoserve.bench.load import _arrivals, percentiles, run_load
from nanoserve.bench.streams import OpenAiStream
from nanoserve.bench.workloads import SHAPES, Job, Shape
from nanoserve.cli.bench import run_bench
from nanoserve.cli.parser import build_parser
from tests.support.checkpoints import save_benchmark_checkpoint
from tests.support.servers import free_port, metrics_of, run_cli, serve

NAME = r"$\wide$"  # matplotlib would parse this as a formula
SMALL = "--requests", 6, "--input-tokens", "3-9", "--output-tokens", 5


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_benchmark_checkpoint(tmp_path_factory.mktemp("bench"))
    with serve(model, "--served-model-name", NAME) as running:
        yield running


def bench(*flags):
    run_bench(build_parser().parse_args(["bench", *map(str, flags)]))


def test_a_sweep_gives_a_table_figures_and_a_plot(server, tmp_path):
    output, plot = tmp_path / "figures.json", tmp_path / "plot.svg"
    flags = "--server", server.address, "--concurrency", 1, 4, "-o", output, "--plot", plot
    done = run_cli("bench", *SMALL, *flags)
    assert done.returncode == 0, done.stderr
    report = json.loads(output.read_text())
    assert (report["format_version"], report["model"]) == (1, NAME)
    assert report["workload"]["input_tokens"] == [3, 9]
    for count, run, row in zip([1, 4], report["runs"], done.stdout.splitlines()[2:], strict=True):
        assert (run["concurrency"], run["completed"], run["output_tokens"]) == (count, 6, 30)
        assert run["output_tokens_per_second"] == pytest.approx(30 / run["seconds"])
        assert 0 < run["first_token_ms"]["p50"] <= run["request_ms"]["max"] < 1000 * run["seconds"]
        assert row.split()[:5] == [str(count), "at", "once", f"{30 / run['seconds']:.1f}", "0"]
    assert ElementTree.parse(plot).getroot().tag.endswith("svg")
    assert "4 at once" in plot.read_text()


@pytest.mark.parametrize("target_flag", ["--server", "--url"])
def test_the_server_does_the_work_that_is_reported(server, target_flag, tmp_path):
    before = metrics_of(server)
    where = server.address if target_flag == "--server" else server.http
    bench(target_flag, where, *SMALL, "--shared-tokens", 32, "--rate", 200, "-o", tmp_path / "out")
    [run] = json.loads((tmp_path / "out").read_text())["runs"]
    assert (run["rate"], run["concurrency"], run["output_tokens"]) == (200, None, 30)
    done = metrics_of(server) - before
    assert done["nanoserve_output_tokens_total"] == 2 + 1 + 30  # the warm-up, and the prefix
    assert done["nanoserve_cached_tokens_total"] == 6 * 32


@pytest.mark.parametrize("target_flag", ["--server", "--url"])
def test_failed_requests_are_counted_and_fail_the_command(server, target_flag, tmp_path):
    where = server.address if target_flag == "--server" else server.http
    lengths = "--requests", 8, "--input-tokens", "900-1100", "--output-tokens", 1
    with pytest.raises(NanoserveError, match=r"\d of 8 requests failed: .*1,?024"):
        bench(target_flag, where, *lengths, "-o", tmp_path / "out")
    [run] = json.loads((tmp_path / "out").read_text())["runs"]
    too_long = sum(
        len(job.prompt) >= 1024 for job in Shape(8, (900, 1100), (1, 1)).make_workload(0).jobs
    )
    assert 0 < too_long == sum(run["errors"].values()) == 8 - run["completed"]
    assert (run["output_tokens"], run["token_gap_ms"]) == (8 - too_long, {})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input-tokens", "9-3"], "--input-tokens must be a count above 0"),
        (["--output-tokens", "0"], "--output-tokens must be"),
        (["--requests", "0"], "--requests must be"),
        (["--concurrency", "1", "0"], "--concurrency must be"),
        (["--concurrency", "65", "--concurrency", "1"], "needs as many --requests"),
        (["--rate", "nan"], "--rate must be"),
        (["--rate", "1", "--concurrency", "1"], "not allowed with"),
        (["--top-p", "2"], "top_p must be"),
        (["--requests", "99999", "--shared-tokens", "99999"], "all prompts together"),
        (["--plot", "plot.doc"], "--plot must be a file that ends in"),
        (["--plot", "a.svg", "-o", "a.svg"], "the same file"),
        (["-o", "missing/out.json"], "No such file"),
        (["--url", "127.0.0.1:1"], "the URL must be like"),
        (["--url", "http://user:secret@127.0.0.1:1"], "without a user"),
        (["--url", "http://127.0.0.1:1", "--model", "x"], "--name chooses"),
    ],
)
def test_bad_flags_are_named_before_anything_runs(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nowhere = [] if "--url" in flags else ["--server", f"unix:{tmp_path}/none"]
    with pytest.raises(NanoserveError, match=message):
        bench(*flags, *nowhere)
    assert not list(tmp_path.iterdir())


def test_a_grpc_address_is_no_url(server):
    with pytest.raises(NanoserveError, match="for gRPC use --server"):
        bench("--url", f"http://{server.address}")


def test_an_unreachable_server_leaves_an_earlier_output_intact(tmp_path):
    earlier = tmp_path / "out.json"
    earlier.write_text("earlier")
    with pytest.raises(NanoserveError, match="refused"):
        bench("--url", f"http://127.0.0.1:{free_port()}", "-o", earlier)
    assert earlier.read_text() == "earlier"


@contextmanager
def answering(*events):
    """Gives a stream to a server that answers one request with these server-sent events."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(b": a comment\r\n\r\n")
            self.wfile.writelines(f"data:{event}\r\n\r\n".encode() for event in events)

    with HTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.handle_request).start()
        yield OpenAiStream(f"http://127.0.0.1:{other.server_port}", "sk-secret", "theirs")


TOKEN, EMPTY = '{"choices": [{"text": "a"}]}', '{"choices": [{"text": ""}]}'
USAGE = '{"choices": [], "usage": {"completion_tokens": 2}}'


def test_another_server_gets_one_connection_and_only_a_key_that_is_meant_for_it(monkeypatch):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            requests.append((self.client_address, self.headers["Authorization"]))
            body = "".join(f"data: {each}\n\n" for each in (TOKEN, TOKEN, USAGE, "[DONE]"))
            self.send_response_only(200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body.encode())

    monkeypatch.setenv("NANOSERVE_API_KEY", "for-our-own-server")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.serve_forever, args=[0.01], daemon=True).start()
        words = "--url", f"http://127.0.0.1:{other.server_port}", "--name", "theirs"
        words += "--requests", 3, "--concurrency", 1, "--output-tokens", 2
        for flags, sent in ((), None), (("--api-key", "theirs"), "Bearer theirs"):
            requests.clear()
            bench(*words, *flags)
            assert requests == [(requests[0][0], sent)] * 4
        other.shutdown()


def test_only_chunks_with_tokens_are_timed():
    with answering(EMPTY, TOKEN, TOKEN, EMPTY, USAGE, "[DONE]", "never read") as stream:
        assert len(list(stream(Job([100], 2)))) == 2


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([TOKEN, USAGE], "had 2 tokens, not 3"),
        ([TOKEN], "cut short"),
        ([TOKEN, '{"error": "out of\\nmemory"}'], r"out of\\nmemory"),
        (['{"error": "sk-secret is wrong"}'], r"\[key\] is wrong"),
        (["<html>"], "did not answer as OpenAI"),
        (["[1]"], "did not answer as OpenAI"),
    ],
)
def test_an_answer_that_is_not_whole_is_a_failure(events, message):
    with answering(*events) as stream, pytest.raises(NanoserveError, match=message):
        list(stream(Job([100], 3)))


@pytest.mark.parametrize(("load", "at_once"), [({"concurrency": 3}, 3), ({"rate": 1e4}, 42)])
def test_concurrency_is_kept_and_arrivals_wait_for_no_answer(load, at_once):
    together, in_flight, counts = threading.Barrier(at_once, timeout=60), set(), []

    def stream(job):
        in_flight.add(id(job))
        together.wait()
        counts.append(len(in_flight))
        yield
        in_flight.remove(id(job))

    assert run_load(stream, Shape(42, (1, 1), (1, 1)).make_workload(0), **load).completed == 42
    assert max(counts) == at_once


def test_arrivals_are_poisson_at_the_rate_asked():
    gaps = [later - earlier for earlier, later in pairwise(_arrivals(4000, rate=5))]
    assert statistics.mean(gaps) == pytest.approx(0.2, rel=0.005)
    assert statistics.stdev(gaps) == pytest.approx(0.2, rel=0.05)


def test_percentiles_are_not_interpolated():
    assert percentiles(range(200, 0, -1)) == {"p50": 1e5, "p90": 1.8e5, "p99": 1.98e5, "max": 2e5}
    assert set(percentiles([2]).values()) == {2000}


def test_each_seed_gives_the_same_lengths_and_other_tokens():
    first, again, second = (SHAPES["mixed"].make_workload(seed).jobs for seed in (0, 0, 1))
    assert first == again
    for one, other in zip(first, second, strict=True):
        assert (len(one.prompt), one.output_tokens) == (len(other.prompt), other.output_tokens)
        assert one.prompt[:16] != other.prompt[:16]
