"""`nanoserve quantize`, and its output in transformers."""

import errno
import json
import random
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from nanoserve import LLM
from nanoserve.cli.calibration_text import read_windows
from nanoserve.common.errors import NanoserveError
from nanoserve.kernels.quantized import dequantize
from nanoserve.worker.loading.formats import open_checkpoint
from tests.support.checkpoints import BOS, edit_weights, oracle, oracle_logits, save_checkpoint
from tests.support.int8 import WHOLE_GROUPS, assert_same_weights, relative_error, run_quantize
from tests.support.local import all_logits, greedy, text_pipeline
from tests.support.quantizers import resave_as_held
from tests.worker.test_families import (
    EXPERTS,
    FAMILIES,
    TOKENS,
    is_longrope,
    save_with_vision_tower,
)

FEW = "--calibration-tokens", 40, "--evaluation-tokens", 40
FOUR_BITS = "--bits", 4, "--calibration-tokens", 512, "--evaluation-tokens", 40


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text"
    path.write_text("".join(random.Random(0).choices("abcdé \n", k=900)))
    return path


# transformers cannot read their experts once they are quantized.
STACKED_FAMILIES = "granite-moe", "granite-shared", "granite4-moe-nope"
WHOLE_EXPERTS = WHOLE_GROUPS | {"intermediate_size": 32, "moe_intermediate_size": 32}
WHOLE_EXPERTS |= {"shared_intermediate_size": 64, "shared_expert_intermediate_size": 64}


@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in STACKED_FAMILIES])
def test_the_output_opens_here_and_in_transformers(family, text, tmp_path):
    tied = family in ("llama3", "gemma3")
    options = FAMILIES[family] | {"tie_word_embeddings": tied, "shard_size": "150KB"}
    model = save_checkpoint(tmp_path / "model", **options)
    run_quantize(model, "-o", tmp_path / "out", "--calibration", text, "--keep", 0.15, *FEW)
    # These random models amplify errors quickly, and a token may be routed to another expert.
    assert_same_weights(
        tmp_path / "out", TOKENS, variant={"uses_long_rope": is_longrope(model)}, rounding=0.3
    )


@pytest.mark.parametrize(("family", "flags"), [("qwen2-moe", FEW), ("mixtral", FOUR_BITS)])
def test_stacked_experts_are_written_as_if_they_were_separate(family, flags, text, tmp_path):
    model = save_checkpoint(tmp_path / "model", **FAMILIES[family] | WHOLE_EXPERTS)
    run_quantize(model, "-o", tmp_path / "separate", "--calibration", text, *flags)
    resave_as_held(model)
    run_quantize(model, "-o", tmp_path / "out", "--calibration", text, *flags)
    ours, separate = (all_logits(tmp_path / name, TOKENS[:60]) for name in ("out", "separate"))
    assert torch.equal(ours, separate)
    assert_same_weights(tmp_path / "out", TOKENS[:60], rounding=0.3)
    written = load_file(tmp_path / "out/model.safetensors")
    assert {written[name].dtype for name in written if "gate.weight" in name} == {torch.float32}


@pytest.mark.parametrize(("flags", "limit"), [(FEW, 0.02), (FOUR_BITS, 0.3)], ids=["8", "4"])
def test_granite_s_experts_stay_stacked(flags, limit, text, tmp_path, capsys):
    model = save_checkpoint(tmp_path / "model", **FAMILIES["granite-shared"] | WHOLE_EXPERTS)
    out = tmp_path / "out"
    run_quantize(model, "-o", out, "--calibration", text, "--keep", 0, *flags)
    assert "transformers cannot load this copy" in capsys.readouterr().out
    written = open_checkpoint(str(out)).open_weights(torch.device("cpu"))

    def expand(tensors):
        for name, original in tensors.items():
            shape = tuple(original.shape)
            whole = [range(size) for size in shape[-2:]]
            if original.ndim == 3:
                read = partial(written.read_stacked_matrix, name, shape)
                values = torch.stack([dequantize(read(index, *whole)) for index in range(shape[0])])
            elif original.ndim == 2:
                values = dequantize(written.read_matrix(name, shape, *whole))
            else:
                continue
            error = relative_error(values, original)
            assert error == 0 if "router" in name else error < limit
            assert error > limit / 10 or "_linear" not in name
            tensors[name] = values

    edit_weights(Path(model), expand)
    assert relative_error(all_logits(out, TOKENS), oracle_logits(oracle(model), TOKENS)) < 0.1


def test_experts_in_bfloat16_open_in_transformers(text, tmp_path):
    """Its grouped products need rows of a multiple of 16 bytes, as published models have."""
    # Every token uses every expert, because rounding would otherwise decide the router's ties.
    every_expert = {"num_experts_per_tok": EXPERTS["num_experts"]}
    options = FAMILIES["qwen3-moe"] | WHOLE_EXPERTS | every_expert
    model = save_checkpoint(tmp_path / "model", dtype=torch.bfloat16, **options)
    out = tmp_path / "out"
    run_quantize(model, "-o", out, "--calibration", text, *FEW)
    theirs = oracle_logits(oracle(out, "auto"), TOKENS[:30])
    assert relative_error(all_logits(out, TOKENS[:30]), theirs) < 0.1


@pytest.mark.parametrize(
    "options",
    [
        {"family": "olmo2", "tie_word_embeddings": True},
        {"family": "olmoe", "num_experts": 4, "num_experts_per_tok": 4},
    ],
    ids=["dense", "experts"],
)
def test_a_model_of_the_transformers_back_end_is_rounded(options, text, tmp_path):
    model = save_checkpoint(tmp_path / "model", **WHOLE_GROUPS | options)
    run_quantize(model, "-o", tmp_path / "out", "--calibration", text, *FEW)
    assert_same_weights(tmp_path / "out", TOKENS[:60])
    errors = weight_errors(model, tmp_path / "out").values()
    assert 0 < min(errors) < max(errors) < 0.02


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("olmo2", ["--bits", 4], "--bits 4 needs the native decoder, and this model runs on the"),
        ("olmo2", ["--keep", 0.1], "--keep needs the native decoder"),
        ("gpt2", [], "compressed-tensors cannot store any of its layers; serve it with"),
    ],
)
def test_what_the_transformers_back_end_cannot_do_is_named(family, flags, message, text, tmp_path):
    model = save_checkpoint(tmp_path / "model", family, num_key_value_heads=6)
    with pytest.raises(NanoserveError, match=message):
        run_quantize(model, "-o", tmp_path / "out", "--calibration", text, *FEW, *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("keep", "is_resaved"), [(0.2, False), (0.9, False), (0, True)])
def test_a_vision_tower_is_copied_as_it_is(text, tmp_path, keep, is_resaved):
    model = save_with_vision_tower(tmp_path / "model", is_tied=True)
    if is_resaved:
        resave_as_held(model)
    run_quantize(model, "-o", tmp_path / "out", "--calibration", text, "--keep", keep, *FEW)
    assert_same_weights(tmp_path / "out", TOKENS)


@pytest.mark.parametrize(
    "options",
    [
        {"tie_word_embeddings": True},
        {"intermediate_size": 101},  # down_proj cannot have 4 bits
        {"family": "phi3"},
        {"family": "qwen3_moe", "mlp_only_layers": [0], **EXPERTS, "moe_intermediate_size": 32},
        {"family": "qwen3_moe", **EXPERTS},  # nor can these experts
        FAMILIES["glm4-moe"] | WHOLE_EXPERTS,
    ],
    ids=["tied", "odd-width", "fused", "experts", "odd-experts", "shared-expert"],
)
def test_4_bits_open_here_and_in_transformers(options, text, tmp_path):
    model = save_checkpoint(tmp_path / "model", **WHOLE_GROUPS | options, shard_size="150KB")
    out = tmp_path / "out"
    run_quantize(model, "-o", out, "--calibration", text, "--keep", 0.12, *FOUR_BITS)
    assert_same_weights(out, TOKENS[:60], rounding=0.3)
    assert not any(path.is_dir() for path in out.iterdir())
    # A matrix that both read alike could still have been written wrongly.
    errors = {bits_of(out, name): error for name, error in weight_errors(model, out).items()}
    assert errors[8] < 0.02 < errors[4] < 0.3


def bits_of(folder, name):
    tensors = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    if f"{name}_packed" not in tensors:
        return 8
    return 32 * tensors[f"{name}_packed"].shape[1] // int(tensors[f"{name}_shape"][1])


def weight_errors(model, quantized):
    """The relative error of each projection, from the smallest to the largest."""
    original = open_checkpoint(str(model)).open_weights(torch.device("cpu"))
    written = open_checkpoint(str(quantized)).open_weights(torch.device("cpu"))
    errors = {}
    for name, shape in original.shapes.items():
        if "proj" in name and len(shape) == 2:
            whole = name, shape, *map(range, shape)
            values = dequantize(written.read_matrix(*whole))
            errors[name] = relative_error(values, original.read_matrix(*whole))
    return dict(sorted(errors.items(), key=lambda item: item[1]))


def test_4_bits_beside_a_vision_tower(text, tmp_path):
    model = save_with_vision_tower(tmp_path / "model", is_tied=True, **WHOLE_GROUPS)
    run_quantize(model, "-o", tmp_path / "out", "--calibration", text, "--keep", 0.1, *FOUR_BITS)
    assert_same_weights(tmp_path / "out", TOKENS[:60], rounding=0.3)


def test_calibration_beats_rounding_to_nearest(text, tmp_path):
    model = save_checkpoint(tmp_path / "model", dtype=torch.bfloat16, **WHOLE_GROUPS)
    out = tmp_path / "out"
    run_quantize(model, "-o", out, "--calibration", text, "--keep", 0, *FOUR_BITS)
    unseen = text_pipeline(model).tokenizer.encode("a bad cab débâcle\nadded a dead bee " * 4)
    exact = all_logits(model, unseen)
    rounded = all_logits(model, unseen, quantization="int4")
    assert relative_error(all_logits(out, unseen), exact) < 0.8 * relative_error(rounded, exact)
    assert torch.equal(all_logits(out, unseen, quantization="int4"), all_logits(out, unseen))


@pytest.mark.parametrize("layer", [0, 1])
def test_the_sensitive_matrix_keeps_8_bits(layer, text, tmp_path, capsys):
    model = tmp_path / "model"
    save_checkpoint(model, **WHOLE_GROUPS)
    name = f"model.layers.{layer}.mlp"

    def add_outliers(tensors):
        """Keeps the layer's function, but puts a huge weight into every group of down_proj."""
        tensors[f"{name}.up_proj.weight"][::8] /= 12
        tensors[f"{name}.down_proj.weight"][:, ::8] *= 12

    edit_weights(model, add_outliers)
    out = tmp_path / "out"
    run_quantize(model, "-o", out, "--calibration", text, "--keep", 0.08, *FOUR_BITS)
    kept = [each for each in weight_errors(model, out) if bits_of(out, each) == 8]
    assert kept == [f"{name}.down_proj.weight"]
    assert f"3 of 16 matrices, 38.7% of the weights\n  {kept[0]}: KL" in capsys.readouterr().out


def test_4_bits_from_the_least_text(tmp_path):
    model = save_checkpoint(tmp_path / "model", dtype=torch.float16, **WHOLE_GROUPS)
    least = "--calibration-tokens", 2, "--evaluation-tokens", 2
    run_quantize(model, "-o", tmp_path / "out", "--bits", 4, *least)
    assert max(weight_errors(model, tmp_path / "out").values()) < 0.1


def test_a_model_without_whole_groups_is_refused(tiny_model, text, tmp_path):
    with pytest.raises(NanoserveError, match="not multiples of 32; use --bits 8"):
        run_quantize(tiny_model, "-o", tmp_path / "out", "--calibration", text, *FOUR_BITS)
    assert list(tmp_path.iterdir()) == [text]


def test_activations_that_overflow_are_refused(text, tmp_path):
    model = tmp_path / "model"
    save_checkpoint(model, **WHOLE_GROUPS)
    edit_weights(model, lambda tensors: tensors["model.layers.1.input_layernorm.weight"].mul_(1e30))
    with pytest.raises(NanoserveError, match=r"of model\.layers\.1\.self_attn are not finite"):
        run_quantize(model, "-o", tmp_path / "out", "--calibration", text, *FOUR_BITS)


def test_a_tied_embedding_that_is_stored_as_lm_head(text, tmp_path):
    model = tmp_path / "model"
    save_checkpoint(model, tie_word_embeddings=True)
    edit_weights(model, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}))
    run_quantize(model, "-o", tmp_path / "out", "--calibration", text, "--keep", 0, *FEW)
    assert_same_weights(tmp_path / "out", TOKENS, rounding=0.3)


def test_a_tokenizer_that_is_not_the_model_s_is_named(text, tmp_path):
    model = save_checkpoint(tmp_path / "model", vocab_size=200)
    with pytest.raises(NanoserveError, match=r"tokenizer\.json gives the id 258"):
        run_quantize(model, "-o", tmp_path / "out", "--calibration", text, *FEW)


def test_the_working_folder_is_not_replaced(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NanoserveError, match="name a folder inside it"):
        run_quantize(tiny_model, "-o", ".")


def test_with_nothing_kept_it_equals_quantizing_on_load(tmp_path):
    model = save_checkpoint(tmp_path / "model", dtype=torch.bfloat16, tie_word_embeddings=True)
    out = tmp_path / "out"
    out.mkdir()
    run_quantize(model, "-o", out, "--keep", 0, *FEW)
    assert torch.equal(all_logits(out, TOKENS), all_logits(model, TOKENS, quantization="int8"))
    assert LLM(out).chat([{"role": "user", "content": "hi"}], greedy(3))[0].token_ids
    with pytest.raises(NanoserveError, match="it is quantized already"):
        run_quantize(out, "-o", tmp_path / "again")


@pytest.mark.parametrize("layer", [0, 1])
def test_the_sensitive_layer_is_kept_and_the_report_is_true(
    model_copy, layer, text, tmp_path, capsys
):
    name = f"model.layers.{layer}.mlp"

    def add_outlier(tensors):
        """Keeps the layer's function, but makes one input of down_proj huge."""
        tensors[f"{name}.up_proj.weight"][7] *= 300
        tensors[f"{name}.down_proj.weight"][:, 7] /= 300

    edit_weights(model_copy, add_outlier)
    out = tmp_path / "out"
    run_quantize(model_copy, "-o", out, "--calibration", text, "--keep", 0.21, *FEW)
    ignored = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    assert ignored == [f"{name}.{each}_proj" for each in ("down", "gate", "up")]

    _, [window] = read_windows(text, text_pipeline(out).tokenizer, (40, 40), 256)
    theirs = oracle_logits(oracle(model_copy), window)[:-1].log_softmax(1)
    ours = all_logits(out, window)[:-1].log_softmax(1)
    loss = torch.nn.functional.nll_loss
    expected = {
        "perplexity": [loss(each, torch.tensor(window[1:])).exp() for each in (theirs, ours)],
        "KL divergence": [(theirs.exp() * (theirs - ours)).sum(1).mean()],
        "top-1 agreement": [100 * (theirs.argmax(1) == ours.argmax(1)).float().mean()],
    }
    report = capsys.readouterr().out
    for label, values in expected.items():
        found = re.findall(r"\d+\.\d+", re.search(f"^{label}(.*)", report, re.MULTILINE)[1])
        assert list(map(float, found[: len(values)])) == pytest.approx(
            list(map(float, values)), rel=2e-3
        )


def test_calibration_and_evaluation_share_no_text(tiny_model, tmp_path):
    path = tmp_path / "text"
    path.write_text("".join(map(chr, range(33, 127))), encoding="utf-16")
    texts = read_windows(path, text_pipeline(tiny_model).tokenizer, (30, 41), 20)
    assert [list(map(len, windows)) for windows in texts] == [[20, 10], [20, 20]]
    assert {window[0] for windows in texts for window in windows} == {BOS}
    ids = [each for windows in texts for window in windows for each in window[1:]]
    assert ids == sorted(set(ids))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read the calibration file '.*text' .*No such file"),
        (b"", "text' has 0 tokens, and 5,120 are needed"),
        (b"caf\xe9 " * 2000, "text' as UTF-8 text: .* position 3"),
        (b"some text\0" * 2000, "text' is not text"),
    ],
    ids=["missing", "empty", "latin-1", "binary"],
)
def test_a_bad_calibration_file_is_named(tiny_model, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(NanoserveError, match=message):
        run_quantize(tiny_model, "-o", tmp_path / "out", "--calibration", tmp_path / "text")
    assert {each.name for each in tmp_path.iterdir()} <= {"text"}


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(model_copy, text, tmp_path):
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for target in model_copy, text:
        with pytest.raises(NanoserveError, match="exists already"):
            run_quantize(model_copy, "-o", target)
    full = patch("shutil.copyfile", side_effect=OSError(errno.ENOSPC, "No space left"))
    with full, pytest.raises(NanoserveError, match=r"cannot write .*No space left"):
        run_quantize(model_copy, "-o", tmp_path / "out", "--calibration", text, *FEW)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_weights_that_are_not_finite_are_refused(model_copy, text, tmp_path):
    edit_weights(model_copy, lambda tensors: tensors["lm_head.weight"][3].fill_(torch.nan))
    with pytest.raises(NanoserveError, match=r"model.safetensors: 'lm_head.weight' .* not finite"):
        run_quantize(model_copy, "-o", tmp_path / "out", "--calibration", text, "--keep", 0, *FEW)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_terminated_run_fails_and_leaves_nothing(tiny_model, tmp_path):
    command = "quantize", tiny_model, "-o", tmp_path / "out", "--calibration-tokens", "1000000"
    with subprocess.Popen([sys.executable, "-m", "nanoserve", *command]) as process:
        while process.poll() is None and not any(tmp_path.iterdir()):
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM
    assert not any(tmp_path.iterdir())
