"""The files of `nanoserve batch`, without a model: input formats, templates, tables and reruns."""

import csv
import errno
import json
import os
import random
from contextlib import ExitStack, suppress
from itertools import count

import pytest

from nanoserve import NanoserveError
from nanoserve.cli.batch import records
from nanoserve.cli.batch.csv_results import write_table
from nanoserve.cli.batch.output import BatchOutput
from nanoserve.cli.batch.source import BatchInput
from nanoserve.cli.batch.template import RequestTemplate
from nanoserve.common.errors import Reason

REQUESTS = [
    {"max_tokens": 5, "prompt": 'café, "au"; lait\n{x}', "temperature": 0.5},
    {"prompt": "42"},
]
TABLE = 'prompt,temperature,max_tokens\n"café, ""au""; lait\n{x}",0.5,5\n42,,\n'


def template(prompt=None, system=None, is_chat=True, **defaults):
    return RequestTemplate(prompt, system, is_chat, defaults)


@pytest.fixture
def read(tmp_path):
    def lines(data, shared=None, name="in.csv", encoding=None):
        path = tmp_path / name
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        with ExitStack() as cleanup:
            return list(BatchInput(path, encoding, shared or template(), cleanup).lines())

    return lines


def requests(lines):
    return [str(line.error) if line.error else line.request for line in lines]


SAVED_TABLES = {
    "clean": TABLE,
    "UTF-8 from Excel": TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": TABLE.replace("\n", "\r"),
    "semicolons": 'prompt;temperature;max_tokens\n"café, ""au""; lait\n{x}";0,5;5\n42;;\n',
    "Unicode text from Excel": (
        'prompt\ttemperature\tmax_tokens\r\n"café, ""au""; lait\n{x}"\t0.5\t5\r\n42\t\t\r\n'
    ).encode("utf-16"),
    "sep line": "sep=,\n" + TABLE,
    "title": '"Prompts; May",,\n,,\nBy,Ann,\n' + TABLE,
    "empty rows": TABLE.replace("42", ",,\n\n42") + ",,\n ,,\n",
    "short row": TABLE.replace("42,,", "42"),
    "empty cells beyond the header": TABLE.replace("42,,", "42,,,,"),
    "blank and equal headers": TABLE.replace("tokens", "tokens,,,x,x").replace("42,,", "42,,,a,b"),
    "headers as people write them": TABLE.replace("prompt", " Prompt").replace("max_t", "Max T"),
    "typed with spaces": 'temperature, prompt, max_tokens\n0.5, "café, ""au""; lait\n{x}", 5\n, 42',
    "joined": TABLE.replace("42", "\ufeffprompt,temperature,max_tokens\n42"),
}


@pytest.mark.parametrize("name", ["in.csv", "in.txt"])
@pytest.mark.parametrize("form", SAVED_TABLES)
def test_a_table_reads_the_same_however_it_was_saved(read, form, name):
    lines = read(SAVED_TABLES[form], name=name)
    assert requests(lines) == REQUESTS
    assert [line.id for line in lines] == [line.id for line in read(TABLE)]


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(REQUESTS),
        json.dumps(REQUESTS, indent=2, ensure_ascii=False).encode("utf-16"),
        "\n".join(json.dumps([each]) for each in REQUESTS),
        "\n".join(json.dumps(each, indent=2) for each in REQUESTS),
        "\n".join(map(json.dumps, REQUESTS)),
    ],
    ids=["array", "indented", "arrays", "indented objects", "lines"],
)
@pytest.mark.parametrize("name", ["in.json", "in.jsonl"])
def test_json_reads_the_same_in_any_layout(read, data, name):
    assert requests(read(data, name=name)) == REQUESTS


def test_a_legacy_encoding_is_named_and_never_guessed(read):
    assert requests(read(TABLE.encode("cp1252"), encoding="cp1252")) == REQUESTS
    with pytest.raises(NanoserveError, match=r"row 2 is not valid utf-8; .* --encoding cp1252"):
        read(TABLE.encode("cp1252"))


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("in.csv", 'prompt,n\na,1\n"b,1\nc,1\n', "row 3 is not valid CSV"),
        ("in.csv", 'prompt\n"Hi," she said\n', "row 2 is not valid CSV"),
        ("in.csv", "prompt,n,Prompt\na,1,b\n", "columns 1 and 3 are both 'prompt'"),
        ("in.csv", "kind;text\nprompt;a\n", "no column 'prompt' (row 1 has ['kind', 'text'])"),
        ("in.xlsx", b"PK\3\4", "save it as CSV"),
        ("in.json", '[{"prompt": "a"},\n{"prompt": "b"', "not valid JSON: Expecting ',' delimiter"),
        ("in.json", b'[\n{"prompt": "caf\xe9"}]', "line 2 is not valid utf-8"),
    ],
)
def test_a_file_that_is_unclear_is_refused_with_the_cause(read, name, data, words):
    with pytest.raises(NanoserveError, match=f"cannot use .*{name}") as caught:
        read(data, name=name)
    assert words in str(caught.value)


def test_a_row_that_is_unclear_fails_alone(read):
    good, bad = read('prompt,n\n"a\nb",1\n\nHello, world,1\n')
    assert (good.error, bad.number) == (None, 4)
    assert str(bad.error).startswith("the row has 3 cells, and the header has 2; put quotes")
    assert requests(read('[{"prompt": "a"}, 7]', name="in.json")) == [
        {"prompt": "a"},
        "the item must be a JSON object, not 7",
    ]


def test_a_single_column_is_never_split(read):
    prompts = ["a, b; c\td", " e", "f\ng"]
    lines = read('prompt\na, b; c\td\n e\n"f\ng"\n')
    assert requests(lines) == [{"prompt": each} for each in prompts]


def test_cells_get_the_types_of_their_fields(read):
    cells = {"custom_id": "007", "prompt": "true", "echo": "TRUE", "stop": "1", "seed": "1.000"}
    cells |= {"top_p": ",5", "stop_token_ids": "[1, 2]"}
    [line] = read(";".join(cells) + "\n" + ";".join(cells.values()))
    typed = {"echo": True, "top_p": 0.5, "stop_token_ids": [1, 2]}
    # The seed may be one or a thousand, so it stays text, which its check refuses.
    assert {"custom_id": line.custom_id, **line.request} == cells | typed


def test_a_template_fills_in_columns_or_keys_once(read):
    shared = template('{{"q": "{a.b: c}"}} {model}', system="{model}!", top_k=3)
    messages = [
        {"role": "system", "content": "7!"},
        {"role": "user", "content": '{"q": "{model}"} 7'},
    ]
    expected = {"messages": messages, "top_k": 3}
    empty = "the template has nothing to fill in: 'model' is empty"
    assert requests(read("model,a.b: c,n\n7,{model},2\n,,2\n", shared)) == [expected, empty]
    lines = read('{"model": 7, "a.b: c": "{model}"}\n{"model": 7}', shared, "in.jsonl")
    assert requests(lines) == [
        expected,
        "the template needs 'a.b: c', and the fields are ['model']",
    ]
    assert requests(read("x\na\n", template("{x}:", is_chat=False))) == [{"prompt": "a:"}]


def test_defaults_yield_to_a_line_and_count_as_an_edit(read):
    data = '{"prompt": "a", "seed": 0}\n{"url": "u", "body": {"seed": null}}\n{"prompt": "a"}'
    lines = read(data, template(seed=1), "in.jsonl")
    assert [each.get("body", each)["seed"] for each in requests(lines)] == [0, 1, 1]
    plain = read(data, name="in.jsonl")
    is_same = [ours.digest == theirs.digest for ours, theirs in zip(lines, plain, strict=True)]
    assert is_same == [True, False, False]


def test_a_template_that_drops_a_field_counts_as_an_edit(read):
    data = '{"prompt": "a", "max_tokens": 1}'
    (plain,) = read(data, name="in")
    (filled,) = read(data, template("{prompt}", is_chat=False), name="in")
    assert (filled.request, filled.digest == plain.digest) == ({"prompt": "a"}, False)


def answer(line, text):
    choices = [{"index": 0, "text": text}]
    return records.answered(line, {"id": line.id, "model": "m", "choices": choices, "usage": {}})


def test_no_cell_of_a_table_is_a_formula(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(1)", "\t=1", "\r=1", " \n=1", "\0=1", "\uff1d1", "- a"]
    harmless = ["-5", "+1,5", "a=b", '",=1', "a\n=1", "'"]
    source_path, table = tmp_path / "in.csv", tmp_path / "out.csv"
    source_path.write_text("prompt,=head\n" + "a,@b\n" * len(formulas + harmless))
    with ExitStack() as cleanup:
        source = BatchInput(source_path, None, template(), cleanup)
        output = BatchOutput(tmp_path / "records", source.lines(), cleanup)
        output.start()
        for line, text in zip(source.lines(), formulas + harmless, strict=True):
            output.save(line, answer(line, text))
        write_table(table, source, output.file)
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["output"] for row in rows] == [f"'{each}" for each in formulas] + harmless
    assert {row["'=head"] for row in rows} == {"'@b"}


def run_table(folder, table):
    """Answers each row that has no result with its cell in column a."""
    (folder / "in.csv").write_text(table)
    with ExitStack() as cleanup:
        source = BatchInput(folder / "in.csv", None, template("{a}"), cleanup)
        output = BatchOutput(folder / "out", source.lines(), cleanup)
        output.start()
        for line in source.lines():
            if line.error:
                output.save(line, records.refused(line, line.error))
            elif line.position not in output.plan.kept:
                output.save(line, answer(line, line.cells[0]))
        output.finish()


def texts_of(path):
    replies = [records.reply_of(each[2]) for each in records.RecordFile(path, None).scan()]
    return [reply["choices"][0]["text"] for reply in replies if reply]


def test_a_bad_row_does_not_make_two_inputs_the_same(tmp_path):
    run_table(tmp_path, "a,b\n,1\nw,2\nx,3\n")
    with pytest.raises(NanoserveError, match="no result in"):
        run_table(tmp_path, "a,b\n,1\ny,2\nz,3\n")


def test_the_only_line_can_be_edited(tmp_path):
    run_table(tmp_path, "a\nx\n")
    run_table(tmp_path, "a\ny\n")
    with pytest.raises(NanoserveError, match="no result in"):
        run_table(tmp_path, "a\n")
    assert (texts_of(tmp_path / "out"), texts_of(tmp_path / "out.old")) == (["y"], ["x"])


def test_a_full_disk_that_only_fsync_reports_replaces_nothing(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left")

    run_table(tmp_path, "a\nx\n")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(NanoserveError, match="No space left"):
        run_table(tmp_path, "a\ny\nx\n")
    assert (texts_of(tmp_path / "out"), texts_of(tmp_path / "out.journal")) == (["x"], ["y"])


def test_another_file_named_old_is_refused_before_the_run(tmp_path):
    run_table(tmp_path, "a\nx\n")
    (tmp_path / "out.old").write_text("my notes")
    with pytest.raises(NanoserveError, match="move that file away"):
        run_table(tmp_path, "a\ny\n")
    assert (tmp_path / "out.old").read_text() == "my notes"
    assert not (tmp_path / "out.journal").exists()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(20))
def test_no_result_is_lost_or_misplaced_through_edits_failures_and_kills(
    tmp_path, monkeypatch, seed
):
    """Lines finish in any order, and a run may be killed in the middle of any write."""
    rng = random.Random(seed)
    source_path, output_path = tmp_path / "in", tmp_path / "out"
    prompts = ["anchor", *rng.choices("abcd", k=5)]
    finished = set()
    serial = count()
    write = records.RecordFile._write

    def write_or_die(file, data):
        if may_fail and rng.random() < 0.08:
            write(file, data[: rng.randrange(len(data) - 1 or 1)])
            raise Killed
        write(file, data)
        if file.path.suffix == ".journal" and b'"choices"' in data:
            finished.add(json.loads(data)["response"]["body"]["choices"][0]["text"])

    def texts_in(*names):
        paths = [tmp_path / name for name in names]
        return [text for path in paths if path.exists() for text in texts_of(path)]

    def run():
        source_path.write_text("\n".join(json.dumps({"prompt": each}) for each in prompts))
        with ExitStack() as cleanup, suppress(Killed):
            source = BatchInput(source_path, None, template(), cleanup)
            output = BatchOutput(output_path, source.lines(), cleanup)
            output.start()
            pending = [line for line in source.lines() if line.position not in output.plan.kept]
            for line in rng.sample(pending, len(pending)):
                record = answer(line, f"{line.request['prompt']} {next(serial)}")
                if may_fail and rng.random() < 0.2:
                    record = records.refused(line, NanoserveError(Reason.INTERNAL, ""))
                output.save(line, record)
            output.finish()
            return len(pending)

    monkeypatch.setattr(records.RecordFile, "_write", write_or_die)
    monkeypatch.setattr(records.RecordFile, "sync", lambda _: None)  # only to save time
    for may_fail in False, *[True] * 8, False:  # noqa: B007  (the functions above read it)
        place = rng.randint(1, len(prompts))
        prompts[place : place + rng.randint(0, 2)] = rng.choices("abcd", k=rng.randint(0, 2))
        run()
        assert set(texts_in("out", "out.journal", "out.old")) == finished
    texts = texts_in("out")
    assert [text.split()[0] for text in texts] == prompts
    assert (len(set(texts)), run(), texts_in("out")) == (len(texts), 0, texts)
    assert {each.name for each in tmp_path.iterdir()} <= {"in", "out", "out.old"}
