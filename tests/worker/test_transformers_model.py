"""The transformers back end. `make architectures` runs every architecture, and these a few."""

import functools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama import modeling_llama

from benchmarks.sweep.checkpoints import Architecture, save_small_checkpoint
from nanoserve import LLM, NanoserveError
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import Reason
from nanoserve.worker import loaded_model
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.loading.config_fields import CompleteConfig
from nanoserve.worker.models.registry import parse_config
from nanoserve.worker.models.transformers_model.matching import (
    keeps_features_apart,
    match_gated_mlp,
    match_linear,
    match_rms_norm,
)
from nanoserve.worker.models.transformers_model.skeleton import TYPES_THAT_FETCH_CODE
from tests.support.adapters import adapted_oracle, save_adapter
from tests.support.checkpoints import (
    REAL_MODEL,
    assert_answers_match,
    edit_json,
    edit_weights,
    save_checkpoint,
)
from tests.support.forked import Crash, forked_cluster
from tests.support.hub import NAME, running_hub
from tests.support.int8 import WHOLE_GROUPS, relative_error
from tests.support.local import all_logits, greedy, make_drafts_free
from tests.support.quantizers import write_gptq
from tests.support.servers import run_cli

# Each has something that the others lack.
MODEL_TYPES = [
    "olmo2",  # a norm over all the heads, for which ranks gather their shards
    "smollm3",  # layers without RoPE
    "gpt2",  # transposed weights and learned positions
    "phi",  # an LM head with a bias
    "deepseek_v3",  # latent attention, whose values are narrower than its keys; separate experts
    "gpt_oss",  # sinks, sliding windows, and experts with biases and a gate of their own
    "gemma4_text",  # heads of two sizes, keys shared between layers, and a scaled embedding
    "exaone",  # tensors that transformers renames
    "qwen2_vl",  # a vision tower
]
TOKENS = torch.randint(16, 256, (200,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [TOKENS[:70], TOKENS[100:103], TOKENS[150:170]]
PARAMS = greedy(30, logprobs=1)
SIZES = {"max_num_batched_tokens": 32, "max_seq_len": 128}
ON_THE_BACK_END = SIZES | {"model_impl": "transformers"}  # some of these are native families too


def architecture_of(model_type):
    is_causal = model_type not in ("qwen2_vl", "paligemma")
    return Architecture(model_type, "causal" if is_causal else "image-text")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        save_small_checkpoint(architecture_of(model_type), folder)
        return str(folder)

    return save


def eager_oracle(model_type, folder):
    """Only transformers' eager attention applies soft caps and sinks on a CPU."""
    return architecture_of(model_type).auto_class.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def refusal(model, **settings):
    with pytest.raises(NanoserveError) as caught:
        LLM(model, **settings)
    return caught.value


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_in_chunks_from_the_prefix_cache_and_after_preemption(checkpoint, model_type):
    model = checkpoint(model_type)
    with LLM(model, num_kvcache_blocks=9, **ON_THE_BACK_END) as llm:
        [cold] = llm.generate(PROMPTS[0], PARAMS)
        answers = llm.generate(PROMPTS, PARAMS)
        assert llm._engine.scheduler.num_preemptions > 0
        info = llm.model_info()
    assert (info.implementation, info.batch_invariant) == ("transformers", False)
    assert answers[0].usage.cached_tokens == 64
    assert_answers_match(eager_oracle(model_type, model), [PROMPTS[0], *PROMPTS], [cold, *answers])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["olmo2", "deepseek_v3", "gpt_oss", "gemma3n_text"])
def test_on_two_ranks_through_a_crash(checkpoint, model_type, tmp_path):
    model = checkpoint(model_type)
    crash = Crash(tmp_path, rank=1, step=20)
    with (
        forked_cluster(model, crash, tensor_parallel_size=2, **ON_THE_BACK_END) as client,
        ThreadPoolExecutor() as pool,
    ):
        answers = list(pool.map(client.generate, PROMPTS, [PARAMS] * len(PROMPTS)))
    assert crash.has_happened
    assert_answers_match(eager_oracle(model_type, model), PROMPTS, answers)


@pytest.mark.slow
def test_attention_with_a_norm_for_each_head_stays_whole_on_two_ranks(tmp_path):
    model = save_checkpoint(tmp_path, "cohere", use_qk_norm=True, num_key_value_heads=2)
    never = Crash(tmp_path, rank=0, step=-1)
    with forked_cluster(model, never, tensor_parallel_size=2, **SIZES) as client:
        answer = client.generate(PROMPTS[0], PARAMS)
    assert_answers_match(eager_oracle("cohere", model), PROMPTS[:1], [answer])


def test_a_model_may_edit_the_logits_on_a_rank_that_does_not_sample(tiny_model, monkeypatch):
    forward = modeling_llama.LlamaForCausalLM.forward

    def banning_a_token(self, **options):
        output = forward(self, **options)
        output.logits[..., 200] = torch.finfo(torch.float32).min
        return output

    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", banning_a_token)
    settings = Settings(model=tiny_model, model_impl="transformers")
    loaded = LoadedModel(settings, RankGroup(rank=1, tp_size=2))
    assert loaded.model.vocabulary.logits(torch.ones(3, loaded.config.hidden_size)) is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:overflow encountered")  # a sigmoid of 0
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles where there is a GPU")
@pytest.mark.parametrize("model_type", ["deepseek_v3", "gpt_oss"])
def test_on_the_interpreted_triton_kernels(checkpoint, model_type, quick_interpreter):
    model = checkpoint(model_type)
    with LLM(model, attention_backend="triton", max_num_seqs=1, **ON_THE_BACK_END) as llm:
        answers = llm.generate([TOKENS[:12]], greedy(2, logprobs=1))
    assert_answers_match(eager_oracle(model_type, model), [TOKENS[:12]], answers)


@pytest.mark.slow
def test_real_weights_give_the_native_tokens():
    prompts = ["The capital of France is", "def fibonacci(n):\n    "]
    token_ids = {}
    for model_impl in "native", "transformers":
        with LLM(REAL_MODEL, dtype="float32", model_impl=model_impl) as llm:
            assert llm.model_info().implementation == model_impl
            token_ids[model_impl] = [each.token_ids for each in llm.generate(prompts, greedy(24))]
    assert token_ids["transformers"] == token_ids["native"]


def test_with_a_native_draft_model(tiny_model):
    with LLM(tiny_model, model_impl="transformers", speculative_model=tiny_model) as llm:
        drafted = make_drafts_free(llm)
        answers = llm.generate(PROMPTS, PARAMS)
    assert drafted
    assert_answers_match(eager_oracle("llama", tiny_model), PROMPTS, answers)


def test_an_adapter_equals_peft(checkpoint, tmp_path):
    model = checkpoint("olmo2")
    adapter = save_adapter(tmp_path / "tuned", model)
    with LLM(model, lora_dir=tmp_path, **SIZES) as llm:
        tuned = llm.generate(PROMPTS, PARAMS, model="tuned")
        base = llm.generate(PROMPTS, PARAMS)
    assert_answers_match(adapted_oracle(model, adapter), PROMPTS, tuned)
    assert_answers_match(eager_oracle("olmo2", model), PROMPTS, base)


def test_adapters_are_refused_if_two_layers_cannot_be_told_apart(checkpoint, tmp_path):
    error = refusal(checkpoint("hrm_text"), lora_dir=tmp_path)
    assert "several layers of this model end in 'layers.0." in str(error)


def test_weights_that_stay_in_torch_count_in_full_against_memory(checkpoint, monkeypatch, caplog):
    needed_bytes = []
    monkeypatch.setattr(
        loaded_model, "check_weights_fit", lambda size, _: needed_bytes.append(size)
    )
    settings = Settings(model=checkpoint("jetmoe"), quantization="int8")
    loaded = LoadedModel(settings, RankGroup())
    assert needed_bytes == [pytest.approx(loaded.parts.packed_bytes, rel=0.1)]
    assert "most of the weights stay in torch" in caplog.text


@pytest.mark.parametrize("form", ["int8", "int4", "gptq"])
def test_weights_are_quantized_as_the_native_decoder_does_it(form, tmp_path):
    sizes = WHOLE_GROUPS | {"num_local_experts": 4, "num_experts_per_tok": 4}
    model = save_checkpoint(tmp_path, "mixtral", **sizes)
    exact = all_logits(model, TOKENS[:40])
    settings = {"quantization": form}
    if form == "gptq":
        write_gptq(tmp_path, modules=r"(_proj|\.w[123])", group_size=32)
        settings = {}
    native = all_logits(model, TOKENS[:40], **settings)
    ours = all_logits(model, TOKENS[:40], model_impl="transformers", **settings)
    assert relative_error(ours, native) < relative_error(native, exact) / 2


@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen2_vl"])
def test_dummy_weights(checkpoint, model_type):
    logits = all_logits(checkpoint(model_type), TOKENS[:9], load_format="dummy", max_seq_len=64)
    assert logits.std() > 0


def test_the_two_implementations_have_different_fingerprints(tiny_model):
    fingerprints = set()
    for model_impl in "native", "transformers":
        with LLM(tiny_model, model_impl=model_impl) as llm:
            fingerprints.add(llm.generate("a", greedy(1))[0].fingerprint)
    assert len(fingerprints) == 2


# What is refused.


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("mamba", "layer type 'linear_attention' is not supported"),
        ("bloom", "it does not use transformers' attention interface"),
        ("bart", "it counts positions itself"),
        ("roberta", "it gives other logits when it is given positions"),
        ("doge", "it computes with its attention mask"),
        ("paligemma", "its attention is neither causal nor a causal sliding window"),
    ],
)
def test_an_architecture_that_would_run_wrongly_is_refused(checkpoint, model_type, cause):
    error = refusal(checkpoint(model_type), max_seq_len=64)
    assert error.reason == Reason.UNSUPPORTED_MODEL
    assert f"cannot serve {model_type}".lower() in str(error).lower()
    assert cause in str(error)


def pass_a_bias(monkeypatch):
    forward = modeling_llama.LlamaAttention.forward
    with_bias = functools.partialmethod(forward, position_bias=torch.zeros(1))
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", with_bias)


def scale_inside_eager_attention(monkeypatch):
    eager = modeling_llama.eager_attention_forward

    def scaled(module, query, *arguments, **options):
        return eager(module, query * 1.1, *arguments, **options)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", scaled)


def add_the_previous_token(monkeypatch):
    forward = modeling_llama.LlamaMLP.forward

    def mixing(self, x):
        return forward(self, x + 0.01 * x.roll(1, dims=1))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", mixing)


def attend_in_chunks(monkeypatch):
    create_mask = modeling_llama.create_causal_mask

    def chunked(**options):
        return create_mask(**options, and_mask_function=lambda _, __, q, k: q // 100 == k // 100)

    monkeypatch.setattr(modeling_llama, "create_causal_mask", chunked)


def compute_nan(monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x * torch.nan)


def ban_a_token_and_shift_positions(monkeypatch):
    forward = modeling_llama.LlamaForCausalLM.forward

    def shifted(self, input_ids, **options):
        position_ids = torch.arange(input_ids.shape[1])[None] + 2
        output = forward(self, input_ids, position_ids=position_ids, **options)
        output.logits[..., 0] = -1e12
        return output

    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", shifted)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (pass_a_bias, "the attention argument position_bias is not supported"),
        (scale_inside_eager_attention, "LlamaAttention computes attention in a way of its own"),
        (add_the_previous_token, "it mixes tokens outside attention"),
        (compute_nan, "it computes NaN"),
        (ban_a_token_and_shift_positions, "it gives other logits"),
        (attend_in_chunks, "its attention is neither causal nor a causal sliding window"),
    ],
)
def test_the_checks_notice_code_that_no_config_shows(tiny_model, monkeypatch, change, cause):
    change(monkeypatch)
    assert cause in str(refusal(tiny_model, model_impl="transformers"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_impl": "native"}, "architecture 'Olmo2ForCausalLM' is not supported; supported:"),
        ({"pipeline_parallel_size": 2}, "a transformers model has one stage"),
    ],
)
def test_settings_that_the_back_end_cannot_honour(checkpoint, settings, message):
    with pytest.raises(NanoserveError, match=message):
        LoadedModel(Settings(model=checkpoint("olmo2"), **settings), RankGroup())


def test_ranks_are_refused_if_nothing_would_be_split(checkpoint):
    settings = Settings(model=checkpoint("gpt2"), tensor_parallel_size=2)
    with pytest.raises(NanoserveError, match="no tp_plan that splits GPT2LMHeadModel"):
        LoadedModel(settings, RankGroup(tp_size=2))


@pytest.mark.parametrize("model_type", ["smollm3", "deepseek_v3"])
def test_a_rank_holds_half_of_the_model(checkpoint, model_type):
    def load(tp_size):
        settings = Settings(model=checkpoint(model_type), cpu_kernels="reference", max_seq_len=64)
        return LoadedModel(settings, RankGroup(tp_size=tp_size))

    whole, half = load(1), load(2)
    assert half.kv_cache.bytes_per_token * 2 == whole.kv_cache.bytes_per_token
    assert half.parts.packed_bytes < 0.6 * whole.parts.packed_bytes


def test_a_gguf_config_is_refused():
    with pytest.raises(NanoserveError, match="does not read GGUF files"):
        parse_config(CompleteConfig(architectures=["LlamaForCausalLM"]), "transformers")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "tensor model.norm.weight is missing"),
        (lambda tensors: tensors.update(extra=torch.ones(2)), "'extra' is not used by the model"),
    ],
)
def test_tensors_must_match_the_config(model_copy, change, message):
    edit_weights(model_copy, change)
    assert message in str(refusal(model_copy, model_impl="transformers"))


def test_no_code_of_a_checkpoint_is_imported(model_copy, tmp_path):
    marker = tmp_path / "imported"
    (model_copy / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    expected = all_logits(model_copy, TOKENS[:9])
    edit_json(
        model_copy / "config.json",
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        _attn_implementation_internal="someone/kernel",
        attn_implementation="someone/kernel",
        return_dict=False,
    )
    ours = all_logits(model_copy, TOKENS[:9], model_impl="transformers")
    assert_close(ours, expected, rtol=0, atol=1e-3)

    edit_json(model_copy / "config.json", architectures=["OwnLlamaForCausalLM"])
    assert "a checkpoint's own code is never run" in str(refusal(model_copy))
    assert not marker.exists()


def test_no_part_of_a_model_may_fetch_kernels():
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    fetching = {path.parent.name for path in files if b"get_kernel(" in path.read_bytes()}
    assert fetching <= set(TYPES_THAT_FETCH_CODE)
    raw = {
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": {"model_type": "rwkv"},
    }
    with pytest.raises(NanoserveError, match="'rwkv' would fetch kernels from the hub"):
        parse_config(raw)


def test_a_published_config_may_name_the_class_of_its_makers_code(checkpoint):
    raw = json.loads(Path(checkpoint("exaone"), "config.json").read_text())
    raw["architectures"] = ["ExaoneForCausalLM"]
    assert parse_config(raw).implementation == "transformers"


def test_longrope_ends_where_its_short_factors_do():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = transformers.Phi3Config(
        architectures=["Phi3ForCausalLM"],
        num_hidden_layers=1,
        max_position_embeddings=8192,
        original_max_position_embeddings=512,
        rope_parameters=rope,
    )
    assert parse_config(json.loads(config.to_json_string()), "transformers").max_positions == 512


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["mamba", "granitemoehybrid"])
def test_a_refusal_comes_before_the_weights_are_downloaded(checkpoint, model_type, tmp_path):
    with running_hub(tmp_path / "cache") as hub:
        hub.push(checkpoint(model_type))
        result = run_cli("serve", NAME, env=hub.env)
    assert re.search("'linear_attention' is not supported|is a mamba layer", result.stderr)
    assert [path.name for path in tmp_path.glob("cache/**/snapshots/*/*")] == ["config.json"]


# Which modules our kernels replace.


class Mlp(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(4, 4) for _ in range(3))
        self.combine = combine

    def forward(self, x):
        return self.down_proj(self.combine(self.gate_proj(x), self.up_proj(x)))


@pytest.mark.parametrize(
    ("combine", "activation"),
    [
        (lambda gate, up: nn.SiLU()(gate) * up, "silu"),
        (lambda gate, up: nn.GELU("tanh")(gate) * up, "gelu_tanh"),
        (lambda gate, up: nn.GELU()(gate) * up, None),
        (lambda gate, up: nn.SiLU()(up) * gate, None),
        (lambda gate, up: nn.SiLU()(gate) * up.clamp(max=1000), None),
        (lambda gate, up: nn.SiLU()(gate) * up * 1.001, None),
    ],
)
def test_only_a_plain_gated_mlp_is_fused(combine, activation):
    assert match_gated_mlp(Mlp(combine)) == activation


def test_ranks_split_only_an_mlp_that_keeps_its_features_apart():
    linears = "gate_proj", "up_proj", "down_proj"
    assert keeps_features_apart(Mlp(lambda gate, up: nn.GELU()(gate) * up.clamp(max=7)), linears)
    assert not keeps_features_apart(Mlp(lambda gate, up: gate.softmax(-1) * up), linears)


def test_only_a_subclass_that_computes_as_linear_does_is_replaced():
    class Normalized(nn.Linear):
        def forward(self, x):
            return x @ nn.functional.normalize(self.weight).T

    assert match_linear(FalconLinear(8, 16))
    assert not match_linear(Normalized(8, 16, bias=False))


def test_only_a_plain_rms_norm_is_fused():
    assert match_rms_norm(modeling_llama.LlamaRMSNorm(8, eps=1e-5)) == (0, 1e-5)
    assert match_rms_norm(GemmaRMSNorm(8)) == (1, 1e-6)
    assert match_rms_norm(nn.LayerNorm(8, bias=False)) is None
