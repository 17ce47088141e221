"""The reference pages, against the protos and the code."""

import re
from dataclasses import fields
from unittest.mock import Mock

import pytest

import nanoserve
from nanoserve.bench.load import Figures
from nanoserve.bench.workloads import SHAPES
from nanoserve.common.config.settings import SPECS, Settings
from nanoserve.common.errors import Reason
from nanoserve.protos import admin_pb2, inference_pb2
from nanoserve.router.api.anthropic.requests import MESSAGES_FIELDS
from nanoserve.router.api.http_routes import http_app
from nanoserve.router.api.openai.requests import known_fields
from nanoserve.router.api.responses.requests import RESPONSES_FIELDS
from tests.support.local import ROOT

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *(ROOT / "docs").glob("*.md")]


def rows(page, heading):
    """The cells of the table under a heading."""
    text = (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")[2].partition("\n## ")[0]
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| `")]


def names(page, heading):
    cells = (row[0] for row in rows(page, heading))
    return {name.partition("(")[0] for cell in cells for name in re.findall("`(.+?)`", cell)}


def test_calls_and_sampling_fields_are_those_of_the_protos():
    files = inference_pb2.DESCRIPTOR, admin_pb2.DESCRIPTOR
    services = [service for file in files for service in file.services_by_name.values()]
    assert names("api.md", "gRPC") == {call.name for each in services for call in each.methods}
    in_proto = set(inference_pb2.SamplingParams.DESCRIPTOR.fields_by_name)
    assert names("api.md", "Sampling") == in_proto
    assert {each.name for each in fields(nanoserve.SamplingParams)} == in_proto


def test_every_public_name_is_listed_with_its_fields():
    assert names("api.md", "Python") == set(nanoserve.__all__)
    by_name = {re.search(r"\w+", row[0])[0]: " ".join(row) for row in rows("api.md", "Python")}
    for name in "Chat", "Completion", "Logprob", "ToolCall", "Usage":
        public = {each.name for each in fields(getattr(nanoserve, name)) if each.name[0] != "_"}
        assert public <= set(re.findall(r"\w+", by_name[name]))


def test_every_reason_is_listed_with_its_statuses():
    listed = {name.strip("`"): status for name, status, _ in rows("api.md", "Errors")}
    assert set(listed) == set(Reason)
    for name, status in listed.items():
        assert status.islower() or status == f"{Reason(name).status}, {Reason(name).http_status}"


def test_every_setting_is_listed_with_its_default_and_meaning():
    listed = {row[0].strip("`"): row for row in rows("settings.md", "Settings")}
    assert set(listed) == set(SPECS)
    for each in fields(Settings):
        _, default, _, meaning = listed[each.name]
        assert default == ("" if each.default is None else str(each.default).lower())
        assert meaning.startswith(SPECS[each.name].help)


def test_the_load_generators_workloads_and_figures_are_listed():
    assert names("load-testing.md", "Figures") == {each.name for each in fields(Figures)}
    listed = {row[0].split("`")[1]: row[1:] for row in rows("load-testing.md", "Workloads")[1:]}
    for name, shape in SHAPES.items():
        ranges = (sorted(set(each)) for each in (shape.input_tokens, shape.output_tokens))
        lengths = ["-".join(map(str, each)) for each in ranges]
        assert listed[name] == [str(shape.requests), str(shape.shared_tokens), *lengths]


def test_http_routes_and_fields_are_those_of_the_router():
    routes = http_app(bool, Mock(), Settings(enable_tokenizer_info_endpoint=True)).routes
    served = {f"{min(each.methods)} {each.path_format}" for each in routes}
    served = {re.sub(r"(?<=InferenceService/)\w+", "{method}", each) for each in served}
    assert names("http.md", "Routes") == served
    assert names("http.md", "Request fields") == known_fields(True) | known_fields(False)
    shared = names("agents.md", "Fields of both")
    assert names("agents.md", "Responses fields") | shared == RESPONSES_FIELDS
    assert names("agents.md", "Messages fields") | shared == MESSAGES_FIELDS


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [each.lower().replace(" ", "-").replace("'", "") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_source_paths_exist(page):
    folders = "common|router|scheduler_svc|worker|kernels|src|tests|benchmarks|protos"
    paths = re.findall(rf"`((?:{folders})/[\w/.]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []
