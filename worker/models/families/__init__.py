"""The built-in model families. Each is a function that describes it to a decoder.

To add a family, write such a function in its maker's file and list it in FAMILIES. For a small
difference, give ModelConfig a field that decoder.py reads. For layers of another kind, subclass
ModelConfig and name a model class of the family's own, as qwen_hybrid.py and gemma4.py do.
"""

from collections.abc import Callable, Mapping

from nanoserve.worker.loading.config_fields import RawConfig
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.families import (
    gemma,
    gemma4,
    glm,
    gpt_oss,
    granite,
    llama,
    mistral,
    phi,
    qwen,
    qwen_hybrid,
)

# By the name in config.json's `architectures`.
FAMILIES: Mapping[str, Callable[[RawConfig], ModelConfig]] = {
    "LlamaForCausalLM": llama.llama,
    "MistralForCausalLM": mistral.mistral,
    "MixtralForCausalLM": mistral.mixtral,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen2MoeForCausalLM": qwen.qwen2_moe,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Qwen3MoeForCausalLM": qwen.qwen3_moe,
    "Qwen3NextForCausalLM": qwen_hybrid.qwen3_next,
    "Qwen3_5ForCausalLM": qwen_hybrid.qwen3_5,
    "Qwen3_5ForConditionalGeneration": qwen_hybrid.qwen3_5,
    "Qwen3_5MoeForCausalLM": qwen_hybrid.qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": qwen_hybrid.qwen3_5_moe,
    "Phi3ForCausalLM": phi.phi3,
    "Gemma2ForCausalLM": gemma.gemma2,
    "Gemma3ForCausalLM": gemma.gemma3,
    "Gemma3ForConditionalGeneration": gemma.gemma3_without_vision,
    "Gemma4ForCausalLM": gemma4.gemma4,
    "Gemma4ForConditionalGeneration": gemma4.gemma4,
    "Gemma4UnifiedForCausalLM": gemma4.gemma4_unified,
    "Gemma4UnifiedForConditionalGeneration": gemma4.gemma4_unified,
    "GraniteForCausalLM": granite.granite,
    "GraniteMoeForCausalLM": granite.granite_moe,
    "GraniteMoeSharedForCausalLM": granite.granite_moe_shared,
    "GraniteMoeHybridForCausalLM": granite.granite_moe_hybrid,
    "Glm4MoeForCausalLM": glm.glm4_moe,
    "GptOssForCausalLM": gpt_oss.gpt_oss,
}
