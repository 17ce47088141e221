"""`nanoserve batch` with a model: its results, its failures, and resuming a run."""

import csv
import json
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from nanoserve import Client, SamplingParams
from nanoserve.cli.main import main
from tests.support.checkpoints import edit_weights, save_fine_tune
from tests.support.servers import Service, post, run_cli, serve, wait_for
from tests.support.tools import PICTURE, QUESTION

LINES = [
    {"prompt": "h\u00e9\u2028", "seed": 1},
    {
        "custom_id": "b",
        "method": "POST",
        "url": "/v1/completions",
        "body": {"prompt": [[5]], "seed": 2, "echo": True},
    },
    {
        "custom_id": "c",
        "url": "/v1/chat/completions",
        "body": {"messages": QUESTION, "seed": 3, "max_tokens": 5},
    },
    {"custom_id": 4, "messages": QUESTION, "guided_choice": ["yes"]},
]
TEXT = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)
FIRST_RELEASE = Path(__file__).with_name("first_release")


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def results(path):
    return [(r["id"], r["custom_id"], r["response"]["body"]["choices"]) for r in records(path)]


@pytest.fixture
def batch(tiny_server, tmp_path, monkeypatch):
    """Runs the command in this process, which is quicker."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(data, output="out", *flags):
        (tmp_path / "in").write_bytes(data if isinstance(data, bytes) else data.encode())
        files = str(tmp_path / "in"), "-o", str(tmp_path / output)
        return main(["batch", *files, "--server", tiny_server.address, *flags]), tmp_path / output

    return run


def test_both_line_formats_locally_and_on_a_server(batch, tiny_server, tiny_model, tmp_path):
    status, output = batch(TEXT)
    with Client(tiny_server.address) as client:
        plain = client.generate(LINES[0]["prompt"], SamplingParams(seed=1, max_tokens=16)).text
        echoed = (
            client.detokenize([5])
            + client.generate([5], SamplingParams(seed=2, max_tokens=16)).text
        )
    _, labels, choices = zip(*results(output), strict=True)
    assert (status, labels) == (0, (None, "b", "c", 4))
    assert [choices[0][0]["text"], choices[1][0]["text"]] == [plain, echoed]
    assert choices[3][0]["message"]["content"] == "yes"
    local = run_cli(
        "batch", "/dev/stdin", "-o", tmp_path / "local", "--model", tiny_model, input=TEXT
    )
    assert "%|" not in local.stderr, "a log has no progress bar"
    summary = local.stderr.splitlines()[-1]
    assert (local.returncode, summary.startswith("nanoserve: 4 lines: 4 answered")) == (0, True)
    assert results(tmp_path / "local") == results(output)


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be")),
        *(TEXT.replace("\n", ending) for ending in ("\r\n", "\r", " \n\n\t\n", "\n\ufeff")),
        ("\r\n" + TEXT.rstrip()).encode("utf-16"),
    ],
    ids=range(8),
)
def test_encodings_and_line_endings_do_not_change_the_results(batch, data):
    assert results(batch(data)[1]) == results(batch(TEXT, "plain")[1])


def test_integers_may_be_written_as_floats(batch):
    as_floats = batch('{"prompt": "a", "max_tokens": 3.0, "seed": 1e1, "priority": 1.0}')[1]
    plain = batch('{"prompt": "a", "max_tokens": 3, "seed": 10}', "plain")[1]
    assert results(as_floats)[0][2] == results(plain)[0][2]


def test_a_bad_line_fails_alone_by_its_number(batch, capsys):
    bad = {
        b"{oops": "not valid JSON",
        b"[1]": "a JSON object",
        b'{"custom_id": "damaged", "prompt": "caf\xe9"}': "not valid Unicode",
        b'{"custom_id": "kept", "prompt": [999]}': "token ids go from",
        b'{"url": "/v1/moderations", "body": {}}': "url must be",
        b'{"prompt": [[{"role": "user", "content": "a"}]]}': "prompt must be",
        b'{"prompt": "a", "stream": true}': "stream must be",
        json.dumps({"messages": PICTURE}).encode(): "content[1] is an image",
        b'{"prompt": "' + b"x" * (9 << 20) + b'"}': "the limit is",
    }
    data = b"\n\n".join([*bad, b'{"prompt": "fine", "messages": null, "url": null}'])
    status, output = batch(data)
    *failed, fine = records(output)
    assert (status, fine["error"]) == (1, None)
    assert [each["custom_id"] for each in failed[2:4]] == ["damaged", "kept"]
    for index, (record, words) in enumerate(zip(failed, bad.values(), strict=True)):
        assert record["error"]["line"] == 2 * index + 1
        assert words in record["error"]["message"]
    assert "line 3: the line must be" in capsys.readouterr().err
    assert (batch(data)[0], records(output)) == (1, [*failed, fine])


@pytest.mark.parametrize("change", [{"max_completion_tokens": -1}, {"model": "nobody"}])
def test_a_refused_line_has_the_response_that_http_gives(batch, tiny_server, change):
    body = {"messages": QUESTION, **change}
    [record] = records(batch(json.dumps(body))[1])
    reply = post(tiny_server, "/v1/chat/completions", body)
    expected = json.loads(reply.text)
    response = record["response"]
    assert (response["status_code"], response["body"]) == (reply.status, expected)
    assert record["error"]["code"] == expected["error"]["code"]


def test_a_rerun_redoes_only_what_failed_or_was_edited(batch, capsys, tmp_path):
    """No line has a seed, so one that ran again would report another."""
    lines = [{"prompt": "a" * length, "max_tokens": 2, "ignore_eos": True} for length in (1, 2, 3)]
    status, output = batch("\n".join([json.dumps(lines[0]), "{oops", *map(json.dumps, lines[1:])]))
    before = records(output)
    assert "3 answered, 0 kept, 1 failed; tokens: 9 prompt + 6 completion = 15\n" in (
        capsys.readouterr().err
    )
    mended = [lines[0] | {"prompt": "new"}, lines[1], lines[0], lines[2] | {"max_tokens": 5}]
    assert (status, batch("\n".join(map(json.dumps, mended)))[0]) == (1, 0)
    after = [each["response"] for each in records(output)]
    assert after[1:3] == [before[2]["response"], before[0]["response"]]
    assert after[3]["body"]["usage"]["completion_tokens"] == 5
    totals = "13 prompt + 11 completion = 24 (this run: 8 prompt + 7 completion = 15)"
    assert f"2 answered, 2 kept, 0 failed; tokens: {totals}" in capsys.readouterr().err
    assert records(tmp_path / "out.old") == [before[3]]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in", "out", "out.old"]


def test_a_table_with_a_template_gives_a_table(batch, tiny_server, tmp_path):
    flags = "--prompt-template", "Say {Word}", "--system", "Be {tone}", "--choice", "=1+1"
    table = "word;tone;output\r\n-x;kind;-5\r\nb;c;d;e\r\n"
    status, output = batch(table, "out.csv", *flags, "--defaults", '{"n": 2}')
    chat = [{"role": "system", "content": "Be kind"}, {"role": "user", "content": "Say -x"}]
    with Client(tiny_server.address) as client:
        num_prompt_tokens = str(len(client.tokenize(chat)))

    def rows():
        with output.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file, delimiter=";"))

    first, second, failed = rows()
    assert (status, output.read_bytes()[:9]) == (1, '\ufeff"word"'.encode())
    assert [first[name] for name in ("word", "output", "output_2")] == ["'-x", "-5", "'=1+1"]
    assert [first["prompt_tokens"], second["prompt_tokens"]] == [num_prompt_tokens, ""]
    assert (second["choice"], failed["output_2"]) == ("1", "")
    assert failed["error"].startswith("the row has 4 cells, and the header has 3")

    kept = records(tmp_path / "out.csv.jsonl")[0]
    mended = "word;tone;output\n-x;kind;a note\nb;c;d\n"
    assert batch(mended, "out.csv", *flags, "--defaults", '{"n": 2}')[0] == 0
    assert records(tmp_path / "out.csv.jsonl")[0] == kept
    assert [row["output"] for row in rows()] == ["a note", "a note", "d", "d"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--system", "a"], "--system needs a --prompt-template"),
        (["--prompt-template", "{{text}}"], "uses no column"),
        (["--defaults", '{"max_token": 1}'], "did you mean max_tokens?"),
        (["--temperature", "-1"], "temperature must be"),
        (["--encoding", "ansi-1"], "--encoding 'ansi-1' is unknown"),
        ([], "has no column 'prompt' (row 1 has ['id', 'text'])"),
    ],
)
def test_a_mistake_about_the_whole_batch_leaves_no_output(batch, caplog, flags, words):
    status, output = batch("id,text\n1,a\n", "out", *flags)
    assert (status > 0, output.exists(), words in caplog.text) == (True, False, True)


def test_an_output_is_not_named_for_a_format_that_it_does_not_have(batch, caplog):
    status, output = batch(TEXT, "out.XLSX")
    assert (status != 0, output.exists()) == (True, False)
    assert ".xlsx files are not written" in caplog.text


def test_a_run_resumes_from_wherever_its_output_was_cut(batch):
    _, output = batch(TEXT)
    whole, expected = output.read_bytes(), results(output)
    first_end = whole.index(b"\n")
    for cut in 0, 3, 50, first_end, first_end + 1, first_end + 9, len(whole) - 2, len(whole):
        output.write_bytes(whole[:cut])
        assert batch(TEXT)[0] == 0
        assert results(output) == expected
        assert output.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut) + 1])


def rewrite_bodies(path, count, change):
    """Applies `change` to each body, and keeps `count` results and the start of the next."""
    lines = records(path)
    for record in lines:
        change(record["response"]["body"])
    texts = [json.dumps(record) + "\n" for record in lines]
    path.write_text("".join(texts[:count]) + "".join(texts[count:])[:60])


@pytest.mark.parametrize("count", [2, len(LINES)], ids=["half", "whole"])
def test_an_output_of_another_model_is_refused_and_left_as_it_is(batch, count, caplog):
    _, output = batch(TEXT)
    rewrite_bodies(output, count, lambda body: body.update(system_fingerprint="fp_0"))
    before = output.read_bytes()
    assert (batch(TEXT)[0], output.read_bytes()) == (1, before)
    assert "is from another model: 'tiny' 'fp_0', and not 'tiny' 'fp_" in caplog.text


def test_an_output_of_the_first_release_resumes_and_can_be_mended(batch, tmp_path, caplog):
    requests = (FIRST_RELEASE / "requests.jsonl").read_bytes()
    whole = (FIRST_RELEASE / "results.jsonl").read_bytes()
    old = [each["response"] for each in records(FIRST_RELEASE / "results.jsonl")]
    output = tmp_path / "out"

    def rerun(earlier, data):
        output.write_bytes(earlier)
        return batch(data)[0], [each["response"] for each in records(output)]

    status, new = rerun(whole, requests)
    assert (status, new[2]["status_code"], [*new[:2], None, new[3]]) == (1, 400, old)
    status, new = rerun(whole, requests.replace(b"-3", b"3"))
    assert (status, new[2]["status_code"], [*new[:2], None, new[3]]) == (0, 200, old)
    first_two = b"".join(whole.splitlines(keepends=True)[:2])
    status, new = rerun(whole[: len(first_two) + 70], requests)
    assert (len(new), output.read_bytes().startswith(first_two)) == (4, True)
    assert not (tmp_path / "out.old").exists()
    # That release wrote no fingerprints, so the model is known by its name.
    assert rerun(whole.replace(b'"tiny"', b'"other"'), requests)[0] == 1
    assert "is from another model: 'other', and not 'tiny' 'fp_" in caplog.text


def test_json_lines_under_a_tables_name_resume_after_the_rename_that_is_advised(
    batch, tmp_path, caplog
):
    requests = (FIRST_RELEASE / "requests.jsonl").read_bytes().replace(b"-3", b"3")
    earlier = tmp_path / "out.csv"
    earlier.write_bytes((FIRST_RELEASE / "results.jsonl").read_bytes())
    assert batch(requests, "out.csv")[0] == 1
    assert "holds results as JSON Lines; to keep them, rename it to" in caplog.text
    renamed = earlier.rename(tmp_path / "out.csv.jsonl")
    first_result = records(renamed)[0]["response"]
    assert batch(requests, "out.csv")[0] == 0
    assert records(renamed)[0]["response"] == first_result


def test_a_dash_as_the_output_is_standard_output(tiny_server, tmp_path):
    (tmp_path / "in").write_text(TEXT)
    result = run_cli("batch", "in", "-o", "-", "--server", tiny_server.address, cwd=tmp_path)
    assert [json.loads(line)["error"] for line in result.stdout.splitlines()] == [None] * len(LINES)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.slow
def test_a_run_resumes_with_a_copy_of_its_model_and_not_with_a_fine_tune(
    tiny_model, model_copy, tmp_path
):
    source = tmp_path / "in"
    source.write_text(TEXT)
    output = tmp_path / "out"
    command = "batch", source, "-o", output, "--model"
    assert run_cli(*command, tiny_model).returncode == 0
    expected = results(output)
    rewrite_bodies(output, 2, lambda body: None)
    refused = run_cli(*command, save_fine_tune(tiny_model, tmp_path))
    assert (refused.returncode, "is from another model" in refused.stderr) == (1, True)
    assert (run_cli(*command, model_copy).returncode, results(output)) == (0, expected)


@pytest.mark.slow
def test_a_run_stops_when_its_server_changes_the_model(model_copy, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    source.write_text('{"prompt": "a", "max_tokens": 300, "ignore_eos": true}\n' * 2000)
    with (
        serve(model_copy) as server,
        Service(
            "batch", source, "-o", output, "--server", server.address, "--concurrency=2"
        ) as run,
    ):
        wait_for(lambda: output.exists() and output.read_text())
        edit_weights(model_copy, lambda tensors: tensors["lm_head.weight"].neg_())
        server.child("worker").kill()
        assert (run.process.wait(60), "the model has changed" in run.log) == (1, True)
    assert len({each["response"]["body"]["system_fingerprint"] for each in records(output)}) == 1


def test_another_file_is_never_overwritten(batch, tmp_path, caplog):
    _, output = batch(TEXT)
    (tmp_path / "notes").write_text("my notes")
    (tmp_path / "notes.csv").write_text("my table")
    before = output.read_bytes()
    assert batch('{"prompt": "another input"}')[0] == 1
    assert "is for this input, template and defaults; name another output" in caplog.text
    assert [batch(TEXT, name)[0] for name in ("notes", "notes.csv", "notes.csv", "in")] == [1] * 4
    assert caplog.text.count("is no result of a batch") == 2
    assert [(tmp_path / n).read_bytes() for n in ("out", "notes", "notes.csv", "in")] == [
        before,
        b"my notes",
        b"my table",
        TEXT.encode(),
    ]


def test_results_behind_a_slow_line_survive_a_kill(tiny_server, tmp_path):
    source, output, journal = tmp_path / "in", tmp_path / "out", tmp_path / "out.journal"
    slow = {"prompt": ["a"] * 200, "max_tokens": 1000, "ignore_eos": True}
    quick = ['{"prompt": "b", "max_tokens": 1}'] * 3
    source.write_text("\n".join([json.dumps(slow), *quick]))
    command = "batch", source, "-o", output, "--server", tiny_server.address
    with Service(*command) as run:
        wait_for(lambda: journal.exists() and journal.read_text().count("\n") == 3)
        run.process.kill()
        run.process.wait(60)
    finished = sorted(each["response"]["body"]["seed"] for each in records(journal))
    source.write_text("\n".join(quick))
    assert "0 answered, 3 kept" in run_cli(*command).stderr
    assert sorted(each["response"]["body"]["seed"] for each in records(output)) == finished


@pytest.mark.slow
def test_it_backs_off_and_survives_interrupts_with_nothing_lost_or_doubled(tiny_model, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    lines = [
        {"custom_id": i, "prompt": "a", "max_tokens": 300, "ignore_eos": True} for i in range(30)
    ]
    source.write_text("\n".join(map(json.dumps, lines)))

    def count_finished():
        """Results wait in the journal while an earlier line is retried, so those count too."""
        texts = []
        for path in output, tmp_path / "out.journal":
            with suppress(FileNotFoundError):
                texts.append(path.read_text())
        whole_lines = [line for text in texts for line in text.split("\n")[:-1]]
        return len({json.loads(line)["custom_id"] for line in whole_lines})

    # Drafts would finish these repetitive answers before a run could be interrupted.
    flags = "--max-num-seqs", 2, "--max-waiting", 2, "--speculative-model", "none"
    with serve(tiny_model, *flags) as server:
        command = "batch", source, "-o", output, "--server", server.address, "--concurrency", 5
        for how in signal.SIGINT, signal.SIGKILL:
            count = count_finished() + 3
            with Service(*command) as run:
                wait_for(lambda n=count: count_finished() >= n)
                run.process.suspend()
                assert "another run is writing it" in run_cli(*command).stderr
                run.process.send_signal(how)
                run.process.resume()
                assert run.process.wait(60) != 0
                assert "Traceback" not in run.log
        assert run_cli(*command).returncode == 0
    assert [label for _, label, _ in results(output)] == list(range(30))
