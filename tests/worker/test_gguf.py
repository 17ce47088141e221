"""GGUF files from the `gguf` package's writer, against its dequantizer and against transformers."""

import logging
import random
import struct
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.testing import assert_close

from nanoserve import LLM, NanoserveError
from nanoserve.cli.parser import build_parser
from nanoserve.cli.quantize import run_quantize
from nanoserve.common.config.settings import Settings
from nanoserve.kernels.quantized import QuantizedWeight, dequantize
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.loading.gguf.decoding import to_floats, to_quantized
from nanoserve.worker.loading.gguf.weights import GgufWeights
from nanoserve.worker.models import vocabulary
from nanoserve.worker.models.registry import load_config
from nanoserve.worker.models.rope_config import NO_ROPE
from tests.support.adapters import adapted_oracle, save_adapter
from tests.support.checkpoints import VOCAB_SIZE, assert_greedy, oracle, oracle_logits
from tests.support.gguf_files import TinyGguf, random_blocks
from tests.support.hub import NAME, running_hub
from tests.support.local import all_logits, greedy, make_drafts_free
from tests.support.servers import run_cli

TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=100)
PROMPTS = [TOKENS[:3], TOKENS[10:50], TOKENS[60:77]]
CPU = torch.device("cpu")
VECTOR = np.ones(256, "f4"), Type.F32
DOWN = "model.layers.0.mlp.down_proj.weight"
KEPT_TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4".split()  # noqa: SIM905
WIDENED_TYPES = {"Q2_K": "4 bits", "Q3_K": "4 bits", "IQ3_S": "floats", "TQ2_0": "floats"}
# Rounding the activations to int8 moves a logit by less than this. Their deviation is 0.7.
TOLERANCE = 0.25


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyGguf(tmp_path_factory.mktemp("expanded"))


@pytest.fixture(scope="module")
def model_file(tiny, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf")


@pytest.fixture(scope="module")
def truth(tiny):
    return oracle(tiny.expanded)


def load(model, **settings):
    return LoadedModel(Settings(model=str(model), device="cpu", **settings), RankGroup())


def refusal(model, **settings):
    with pytest.raises(NanoserveError) as caught:
        load(model, **settings)
    assert str(caught.value).isprintable()
    return str(caught.value)


def weights_with_down(tiny, folder, tensor_type, **more_tensors):
    """Returns a file's reader, and the values of its DOWN, which is [40, 768]."""
    data = random_blocks(tensor_type, 40, 768, largest=1000)
    tensors = {"blk.0.ffn_down.weight": (data, tensor_type), **more_tensors}
    path = tiny.save(folder / "model.gguf", tensors=tensors)
    weights = open_checkpoint(str(path)).open_weights(CPU)
    return weights, torch.tensor(gguf.dequantize(data, tensor_type))


@pytest.mark.parametrize("name", [*KEPT_TYPES, *WIDENED_TYPES])
def test_every_shard_equals_the_packages_own_values(tiny, name, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        weights, expected = weights_with_down(tiny, tmp_path, Type[name])
    notes = [record.getMessage().rpartition(": ")[2] for record in caplog.records]
    assert notes == ([f"{name} to {WIDENED_TYPES[name]}"] if name in WIDENED_TYPES else [])

    all_rows = range(40)
    shards = [(all_rows, range(768)), (range(7, 30), range(768))]
    shards += [(all_rows, range(*ends)) for ends in ((256, 512), (384, 768), (101, 555))]
    for rows, columns in shards:
        weight = weights.read_matrix(DOWN, (40, 768), rows, columns)
        assert isinstance(weight, QuantizedWeight) == (WIDENED_TYPES.get(name) != "floats")
        assert torch.equal(dequantize(weight), expected[rows][:, columns])


def test_a_large_tensor_is_unpacked_in_chunks_on_several_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    data = random_blocks(Type.Q4_K, 4500, 1024)
    expected = torch.tensor(gguf.dequantize(data, Type.Q4_K))
    assert torch.equal(dequantize(to_quantized(data, Type.Q4_K)), expected)
    assert torch.equal(to_floats(data, Type.Q4_K, torch.float32), expected)


def test_nvfp4_takes_its_second_scale_from_a_tensor_of_its_own(tiny, tmp_path):
    scale = {"blk.0.ffn_down.scale": (np.array([0.25], "f4"), Type.F32)}
    weights, values = weights_with_down(tiny, tmp_path, Type.NVFP4, **scale)
    weight = weights.read_matrix(DOWN, (40, 768), range(40), range(768))
    assert torch.equal(dequantize(weight), values / 4)


def test_weights_take_about_as_much_memory_as_the_file(model_file):
    loaded = load(model_file)
    assert loaded.parts.packed_bytes == pytest.approx(model_file.stat().st_size, rel=0.1)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_logits_match_transformers_on_the_expanded_weights(model_file, truth, kernels):
    ours = all_logits(model_file, TOKENS, cpu_kernels=kernels)
    assert_close(ours, oracle_logits(truth, TOKENS), rtol=0, atol=TOLERANCE)


def test_an_embedding_with_permuted_columns_is_put_in_order(tiny, model_file, monkeypatch):
    read_matrix = GgufWeights.read_matrix

    def reverse_the_embedding(weights, name, *shard):
        weight = read_matrix(weights, name, *shard)
        order = torch.arange(255, -1, -1, dtype=torch.int32)
        return replace(weight, input_order=order) if "embed_tokens" in name else weight

    monkeypatch.setattr(GgufWeights, "read_matrix", reverse_the_embedding)
    monkeypatch.setattr(vocabulary, "ROWS_PER_CHUNK", 100)
    monkeypatch.setattr("nanoserve.kernels.quantized.ROWS_PER_CHUNK", 100)
    embed = load(model_file, dtype="float32").model.vocabulary.embed
    expected = torch.tensor(gguf.dequantize(*tiny.tensors["token_embd.weight"])).flip(1)
    assert torch.equal(embed(torch.arange(VOCAB_SIZE, dtype=torch.int32)), expected)


def test_a_float_file_is_quantized_on_load_but_not_written_out(tiny, tmp_path):
    floats = {
        name: (gguf.dequantize(*stored).astype("f2"), Type.F16)
        for name, stored in tiny.tensors.items()
    }
    path = tiny.save(tmp_path / "m.gguf", tensors=floats)
    assert load(path).dtype == torch.float16
    assert load(path, quantization="int8").parts.packed_bytes < 0.6 * path.stat().st_size
    arguments = build_parser().parse_args(["quantize", str(path), "--output", f"{tmp_path}/out"])
    with pytest.raises(NanoserveError, match="serve a GGUF file with --quantization"):
        run_quantize(arguments)


def metadata_as(tiny, architecture):
    return {key.replace("llama.", f"{architecture}."): each for key, each in tiny.metadata.items()}


@pytest.mark.parametrize("layout", ["separate", "stacked", "gate and up in one stack"])
def test_experts_are_read_from_every_layout(tiny, model_file, layout, tmp_path):
    """Each token goes to both experts. One is the dense model's MLP doubled, and one is silent."""
    tensors = {}
    for layer in "blk.0", "blk.1":
        mlp = {}
        for kind in "gate", "up", "down":
            values = gguf.dequantize(*tiny.tensors[f"{layer}.ffn_{kind}.weight"])
            mlp[kind] = np.stack([0 * values, 2 * values if kind == "up" else values])
            tensors[f"{layer}.ffn_{kind}.weight"] = None
        if layout == "gate and up in one stack":
            mlp["gate_up"] = np.concatenate([mlp.pop("gate"), mlp.pop("up")], axis=1)
        for kind, stack in mlp.items():
            named = {f".{index}": each for index, each in enumerate(stack)}
            for suffix, values in (named if layout == "separate" else {"_exps": stack}).items():
                tensors[f"{layer}.ffn_{kind}{suffix}.weight"] = values, Type.F32
        tensors[f"{layer}.ffn_gate_inp.weight"] = np.zeros((2, 256), "f4"), Type.F32
    metadata = {"llama.expert_count": 2, "llama.expert_used_count": 2}
    ours = all_logits(tiny.save(tmp_path / "m.gguf", metadata, tensors), TOKENS)
    assert_close(ours, all_logits(model_file, TOKENS), rtol=0, atol=TOLERANCE)


def test_granite_4_runs_only_without_mamba_layers(tiny, tmp_path):
    """The converter now stores such a model as granite, but once kept it as granitehybrid."""
    metadata = metadata_as(tiny, "granitehybrid") | {
        "granitehybrid.ssm.state_size": 128,
        "granitehybrid.rope.scaling.finetuned": False,
        "granitehybrid.attention.head_count_kv": [2, 2],
    }
    path = tiny.save(tmp_path / "m.gguf", metadata, architecture="granitehybrid")
    assert load(path).config.rope == NO_ROPE
    metadata["granitehybrid.attention.head_count_kv"] = [2, 0]
    path = tiny.save(path, metadata, architecture="granitehybrid")
    assert "layer 1 is a mamba layer, and only attention layers are supported" in refusal(path)


@pytest.mark.parametrize(("num_layers", "scalar"), [(48, 64), (62, 32)])
def test_gemma_gets_what_its_file_leaves_out(tiny, num_layers, scalar, tmp_path):
    """Only the 27B model scales its queries by the hidden size for each head."""
    metadata = metadata_as(tiny, "gemma3")
    metadata |= {"gemma3.block_count": num_layers, "gemma3.attention.key_length": 64}
    metadata |= {"gemma3.rope.freq_base": 1e6, "gemma3.vision.block_count": 27}
    tensors = {f"blk.{layer}.attn_norm.weight": VECTOR for layer in range(num_layers)}
    tensors["token_embd.weight"] = np.zeros((VOCAB_SIZE, 256), "f2"), Type.F16
    path = tiny.save(tmp_path / "m.gguf", metadata, tensors, architecture="gemma3")
    config = load_config(open_checkpoint(str(path)))
    assert config.attention_scale == scalar**-0.5
    path = tiny.save(path, metadata | {"gemma3.rope.freq_base": None}, tensors, "gemma3")
    assert "as in the files that Ollama converts" in refusal(path)


@pytest.mark.parametrize("name", ["Q2_K", "IQ2_XXS"])
def test_the_estimate_of_memory_allows_for_widening(tiny, name, tmp_path):
    names = [each for each in tiny.tensors if each.startswith("blk") and "norm" not in each]
    blocks = {each: random_blocks(Type[name], len(tiny.tensors[each][0]), 256) for each in names}
    path = tiny.save(tmp_path / "m.gguf", tensors={n: (b, Type[name]) for n, b in blocks.items()})
    parts = load(path).parts
    assert parts.packed_bytes > 1.4 * path.stat().st_size
    assert parts.weights.estimate_bytes() == pytest.approx(parts.packed_bytes, rel=0.1)


def test_neither_the_batch_nor_a_draft_model_changes_a_token(model_file, truth):
    params = greedy(12, logprobs=1)
    with LLM(model_file, num_kvcache_blocks=32) as llm:
        alone = [llm.generate(prompt, params)[0] for prompt in PROMPTS]
    with LLM(model_file, num_kvcache_blocks=32, speculative_model=str(model_file)) as llm:
        drafted = make_drafts_free(llm)
        together = llm.generate(PROMPTS, params)
    assert drafted
    assert [each.logprobs for each in together] == [each.logprobs for each in alone]
    assert_greedy(truth, PROMPTS[1], alone[1].token_ids, TOLERANCE)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        # Three ranks cut the MLP's rows inside their groups.
        pytest.param({"tensor_parallel_size": 3}, marks=pytest.mark.slow),
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_adapter_for_the_original_model_fits(tiny, model_file, truth, settings, tmp_path):
    adapter = save_adapter(tmp_path / "a", tiny.expanded, lora_alpha=2)
    with LLM(model_file, lora_dir=tmp_path, num_kvcache_blocks=32, **settings) as llm:
        base, adapted = llm.generate([PROMPTS[1]] * 2, greedy(12), model=["", "a"])
    assert base.token_ids != adapted.token_ids
    assert_greedy(truth, PROMPTS[1], base.token_ids, TOLERANCE)
    assert_greedy(adapted_oracle(tiny.expanded, adapter), PROMPTS[1], adapted.token_ids, TOLERANCE)


def test_a_split_file_opens_by_any_part_or_by_its_folder(tiny, model_file, tmp_path):
    tiny.save(tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    expected = all_logits(model_file, TOKENS[:8])
    for name in third, tmp_path:
        assert torch.equal(all_logits(name, TOKENS[:8]), expected)

    second.rename(tmp_path / "renamed.gguf")
    assert "'m-00002-of-00003.gguf' is missing; a split model needs all" in refusal(first)
    assert "is part 2 of 3, which its name does not say" in refusal(tmp_path / "renamed.gguf")


def test_the_fingerprint_covers_every_part(tiny, tmp_path):
    tiny.save(tmp_path / "m.gguf", split_max_tensors=8)
    digests = {load(tmp_path).fingerprint_parts()["weights"]}
    for path in tmp_path.iterdir():
        data = bytearray(path.read_bytes())
        data[-1000] ^= 1
        path.write_bytes(data)
        digests.add(load(tmp_path).fingerprint_parts()["weights"])
    assert len(digests) == 4


BESIDE = "mmproj-F16.gguf", "imatrix.gguf", "mtp-m-Q4_0.gguf", "._m-Q4_0.gguf", "README.md"
SEVERAL = "m-Q4_0", "m.Q4_K", "m-Q4_K_M", "m-UD-Q4_K_M", "m-IQ4_XS-imatrix", "m-f16", "m-BF16"


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("Q4_0", "m-Q4_0"),
        ("q4_k", "m.Q4_K"),
        ("Q4_K_M", "m-Q4_K_M"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M"),
        ("IQ4_XS", "m-IQ4_XS-imatrix"),
        ("F16", "m-f16"),
        ("m-BF16.gguf", "m-BF16"),
    ],
)
def test_a_tag_chooses_one_file(tag, chosen, tmp_path):
    for name in *BESIDE, *(f"{stem}.gguf" for stem in SEVERAL):
        (tmp_path / name).touch()
    assert f"'{chosen}.gguf' is not a GGUF file" in refusal(f"{tmp_path}:{tag}")


def test_a_folder_needs_a_choice_only_among_models(tiny, tmp_path):
    for name in BESIDE:
        (tmp_path / name).touch()
    (tmp_path / "config.json").write_text("{}")
    tiny.save(tmp_path / "m-Q4_0.gguf")
    assert load(tmp_path).config.num_layers == 2
    (tmp_path / "m-Q8_0.gguf").touch()
    assert refusal(tmp_path).endswith("models; choose one as FOLDER:TAG: 'Q4_0', 'Q8_0'")
    assert "no GGUF model matches 'Q5_0'; choose one" in refusal(f"{tmp_path}:Q5_0")
    tiny.save(tmp_path / "m-Q5_0/m-Q5_0.gguf", split_max_tensors=11)
    assert load(f"{tmp_path}:Q5_0").config.num_layers == 2


def test_safetensors_come_before_a_gguf_file_beside_them(tiny, model_copy):
    tiny.save(model_copy / "m-Q4_0.gguf")
    assert load_config(open_checkpoint(str(model_copy))).hidden_size == 72
    assert load_config(open_checkpoint(f"{model_copy}:Q4_0")).hidden_size == 256


# Prints one line for each model that is named.
READ_MODELS = """
import sys
from nanoserve.common.errors import NanoserveError
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.registry import load_config
for name in sys.argv[1:]:
    try:
        checkpoint = open_checkpoint(name)
        checkpoint.download()
        print(load_config(checkpoint).max_positions)
    except NanoserveError as error:
        print(error)
assert not {"torch", "transformers"} & sys.modules.keys()
"""


@pytest.fixture
def hub(tiny, tmp_path):
    """Its files differ by their context lengths."""
    folder = tmp_path / "repository"
    tiny.save(folder / "m-Q4_K_M.gguf", {"llama.context_length": 400})
    tiny.save(folder / "Q8_0/m-Q8_0.gguf", {"llama.context_length": 800}, split_max_tensors=12)
    (folder / "mmproj-m-Q8_0.gguf").write_text("an encoder")
    with running_hub(tmp_path / "cache") as hub:
        hub.push(folder)
        yield hub


def read_models(hub, *tags, **env):
    names = [NAME + tag for tag in tags]
    result = run_cli("-c", READ_MODELS, *names, command=[sys.executable], env=hub.env | env)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_a_repository_gives_only_the_chosen_files_and_then_needs_no_network(hub):
    untagged, unknown, chosen = read_models(hub, "", ":Q2_K", ":q8_0")
    assert untagged.endswith("several GGUF models; choose one as OWNER/REPO:TAG: 'Q8_0', 'Q4_K_M'")
    assert "no GGUF model matches 'Q2_K'" in unknown
    assert chosen == "800"
    fetched = {path.rpartition("/")[2] for path in hub.requests if path.endswith(".gguf")}
    assert fetched == {"m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"}

    hub.requests.clear()
    assert read_models(hub, ":Q8_0", "") == ["800", untagged]
    assert hub.requests == []


@pytest.mark.slow
def test_a_file_from_hf_download_is_found_offline(hub, tmp_path):
    script = f"import huggingface_hub as hub; hub.hf_hub_download({NAME!r}, 'm-Q4_K_M.gguf')"
    assert run_cli("-c", script, command=[sys.executable], env=hub.env).returncode == 0
    hub.failures["."] = 400
    [message] = read_models(hub, ":Q4_K_M")
    assert "cannot fetch the list of its files" in message
    assert message.endswith("set HF_HUB_OFFLINE=1")
    assert read_models(hub, ":Q4_K_M", "", HF_HUB_OFFLINE="1") == ["400", "400"]


@pytest.mark.slow
def test_a_failing_hub_does_not_swap_safetensors_for_gguf(tiny, hub, model_copy):
    tiny.save(model_copy / "m-Q4_0.gguf", {"llama.context_length": 400})
    hub.push(model_copy)
    hub.failures["safetensors"] = 400
    assert "cannot fetch model.safetensors" in read_models(hub, "")[0]


def after(marker, skip, replacement):
    """A change to a file's bytes, `skip` bytes after the end of `marker`."""

    def change(data):
        start = data.index(marker) + len(marker) + skip
        return data[:start] + replacement + data[start + len(replacement) :]

    return change


HUGE = struct.pack("<Q", 2**60)
# After a matrix's name come the number of its dimensions, its two sizes, its type and its offset.
MATRIX = b"blk.0.attn_q.weight"
DAMAGE = {
    "is not a GGUF file; download it again": lambda data: b"<!doctype html><html>",
    "is not a GGUF file": lambda data: b"",
    "its header does not end; download it again": lambda data: data[:3000],
    "is truncated: it has": lambda data: data[:-100],
    "is of GGUF version 1, which is not supported": after(b"GGUF", 0, b"\1"),
    "is big-endian": after(b"GGUF", 0, b"\0\0\0\3"),
    "is damaged: its header has a count of 1,152,": after(b"GGUF", 4, HUGE),
    "has a count of 1,152,": after(b"GGUF", 12, HUGE),
    "a count of 1,152,": after(b"tokenizer.ggml.tokens", 8, HUGE),
    "its header does not end": after(b"tokenizer.ggml.tokens", 16, HUGE),
    "has values of the type 99": after(b"llama.block_count", 0, b"\x63"),
    "is out of place": after(MATRIX, 12, HUGE),
    "is [256, 257] in Q4_K": after(MATRIX, 4, b"\1"),
    "in the unknown type 200; upgrade the gguf package, or": after(MATRIX, 20, b"\xc8"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused(model_file, message, tmp_path):
    (tmp_path / "m.gguf").write_bytes(DAMAGE[message](model_file.read_bytes()))
    assert message in refusal(tmp_path / "m.gguf")


def test_damage_anywhere_in_the_header_raises_only_our_error(model_file, tmp_path):
    data = model_file.read_bytes()
    tokens_start = data.index(b"tokenizer.ggml.model")
    tensors_start = data.index(b"output.weight") - 8
    places = [*range(tokens_start), *range(tensors_start, tensors_start + 400)]
    rng = random.Random(0)
    messages = []
    for place in rng.sample(places, 150):
        (tmp_path / "m.gguf").write_bytes(data[:place] + rng.randbytes(1) + data[place + 1 :])
        try:
            load_config(open_checkpoint(str(tmp_path)))
        except NanoserveError as error:
            messages.append(str(error))
    assert len(messages) > 100
    assert all(map(str.isprintable, messages))


NAN_BLOCKS = np.full((256, 144), 255, np.uint8), Type.Q4_K


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba' is not supported; supported: llama,"),
        ({"metadata": {"general.type": "adapter"}}, "with the adapter in PEFT's format"),
        ({"metadata": {"llama.expert_count": 8}}, "llama.expert_used_count is missing"),
        ({"metadata": {"llama.logit_scale": 8}}, "'llama.logit_scale' is 8, which no built-in"),
        ({"metadata": {"llama.new\n": 1}}, "'llama.new\\n' is 1, which no built-in"),
        ({"metadata": {"llama.rope.dimension_count": 16}}, "'llama.rope.dimension_count' is 16"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "longrope needs the tensor"),
        ({"metadata": {"llama.block_count": 10**9}}, "but there are only 21 tensors"),
        ({"metadata": {"llama.block_count": 1}}, "'blk.1.attn_k.weight' is not used by the model"),
        ({"metadata": {"llama.context_length": None}}, "llama.context_length is missing"),
        ({"metadata": {"llama.feed_forward_length": 512}}, "the metadata implies [512, 256]"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "tensor blk.1.ffn_up.weight is missing"),
        ({"tensors": {"blk.0.attn_q.bias": VECTOR}}, "'blk.0.attn_q.bias' is not used"),
        ({"tensors": {"blk.0.ffn_up.weight": NAN_BLOCKS}}, "has a scale that is not finite"),
        ({"tensors": {"output_norm.weight": (VECTOR[0] * np.inf, Type.F32)}}, "is not finite"),
        ({"tensors": {"x": (np.ones(4, "i4"), Type.I32)}}, "is I32, which the gguf package cannot"),
    ],
)
def test_a_model_that_we_would_not_reproduce_is_refused(tiny, changes, message, tmp_path):
    assert message in refusal(tiny.save(tmp_path / "m.gguf", **changes))


def test_settings_that_do_not_fit_a_file_are_refused(model_file, tiny_model):
    assert "revision applies to hub models" in refusal(model_file, revision="main")
    assert "dummy needs a folder" in refusal(model_file, load_format="dummy")
    assert "leave the tag out" in refusal(f"{tiny_model}:Q4_0")
    assert "one file of a model; name its folder" in refusal(f"{tiny_model}/model.safetensors")
