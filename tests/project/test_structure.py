"""The import rules, and the naming rules that a test can hold."""

import ast
import subprocess
import sys
from collections import defaultdict

import pytest

from tests.support.local import ROOT

# The other top-level folders that each may import.
MAY_IMPORT = {
    "protos": set(),
    "common": {"protos"},
    "router": {"protos", "common"},
    "scheduler_svc": {"protos", "common"},
    "kernels": set(),
    "worker": {"protos", "common", "kernels"},
}
# Every file and sub-package at the top of a folder. Each may import only those after it.
LAYERS = {
    "common": "telemetry cluster config api deep_stack errors",
    "scheduler_svc": "server engine tracing scheduler grammar_waits processing_table planner "
    "speculation policy step running_set waiting_queue block_manager cache sequence bookkeeping "
    "deadlines",
    "router": "service api pooling_call core cluster call_record refusal_log request_ids "
    "sibling_metrics metrics token_histogram auth keys file_watch fair_budget text_threads "
    "model_info text",
    "worker": "server quantization model_runner protocol warmup drafter forward sampling "
    "pooler output_stage step_inputs batch_layout sampling_keys encoder_inputs "
    "loaded_model cache_tables models loading distributed device",
    "kernels": "gpu cpu reference interface batch layer_types matrices delta_net_sizes rounding "
    "quantized int8 host_memory",
}
MODEL_LIBRARIES = {"torch", "numpy", "safetensors", "triton", "transformers", "huggingface_hub"}
NEVER_IMPORTS = {
    "common": MODEL_LIBRARIES,
    "router": MODEL_LIBRARIES,
    "scheduler_svc": {*MODEL_LIBRARIES, "tokenizers", "jinja2"},
}


def python_files(folder):
    return [path for path in (ROOT / folder).rglob("*.py") if "_pb2" not in path.name]


def imports_of(path):
    """Yields each imported name as a list of its parts, also from inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def source_classes():
    folders = [*MAY_IMPORT, "src/nanoserve"]
    for path in {path.resolve() for folder in folders for path in python_files(folder)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                yield str(path.relative_to(ROOT)), node


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_each_folder_imports_only_what_it_may(folder):
    imports = [(path, name) for path in (ROOT / folder).rglob("*.py") for name in imports_of(path)]
    assert imports
    for path, name in imports:
        assert name[0] not in {"pickle", *NEVER_IMPORTS.get(folder, ())}, path
        assert name[0] != "nanoserve" or name[1] in {folder, *MAY_IMPORT[folder]}, path


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_within_a_folder_point_one_way(folder):
    layers = LAYERS[folder].split()
    layer_of = {
        path: path.relative_to(ROOT / folder).parts[0].removesuffix(".py")
        for path in python_files(folder)
        if path != ROOT / folder / "__init__.py"
    }
    assert set(layer_of.values()) == set(layers), "LAYERS must list each of them"
    backwards = [
        f"{path.relative_to(ROOT)} imports {'.'.join(name)}"
        for path, layer in layer_of.items()
        for name in imports_of(path)
        if name[:2] == ["nanoserve", folder] and layers.index(name[2]) < layers.index(layer)
    ]
    assert backwards == []


def test_everything_but_the_worker_runs_without_torch_or_the_hub():
    modules = "router.service", "scheduler_svc.server.service"
    modules += "cli.main", "cli.services", "cli.talk", "cli.bench"
    blocked = f"import sys; sys.modules.update(dict.fromkeys({MODEL_LIBRARIES}))"
    script = "\n".join([blocked, *(f"import nanoserve.{module}" for module in modules)])
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_transformers_still_finds_its_own_kernels_package():
    assert not (ROOT / "kernels/__init__.py").exists()


def test_every_class_has_a_docstring():
    bare = [f"{path}: {cls.name}" for path, cls in source_classes() if not ast.get_docstring(cls)]
    assert bare == []


def test_no_two_classes_share_a_name():
    paths = defaultdict(list)
    for path, cls in source_classes():
        paths[cls.name.lstrip("_")].append(path)
    assert {name: found for name, found in paths.items() if len(found) > 1} == {}
