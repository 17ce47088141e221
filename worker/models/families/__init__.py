"""The built-in model families. Each is a function that describes it to the decoder in decoder.py.

To add a family, write such a function in its maker's file and list it in FAMILIES. If the family
needs something new, give ModelConfig a field for it, and have the decoder read that field.
"""

from collections.abc import Callable, Mapping

from nanoserve.worker.loading.config_fields import RawConfig
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.families import gemma, glm, granite, llama, mistral, phi, qwen

# By the name in config.json's `architectures`.
FAMILIES: Mapping[str, Callable[[RawConfig], ModelConfig]] = {
    "LlamaForCausalLM": llama.llama,
    "MistralForCausalLM": mistral.mistral,
    "MixtralForCausalLM": mistral.mixtral,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen2MoeForCausalLM": qwen.qwen2_moe,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Qwen3MoeForCausalLM": qwen.qwen3_moe,
    "Phi3ForCausalLM": phi.phi3,
    "Gemma2ForCausalLM": gemma.gemma2,
    "Gemma3ForCausalLM": gemma.gemma3,
    "Gemma3ForConditionalGeneration": gemma.gemma3_without_vision,
    "GraniteForCausalLM": granite.granite,
    "GraniteMoeForCausalLM": granite.granite_moe,
    "GraniteMoeSharedForCausalLM": granite.granite_moe_shared,
    "GraniteMoeHybridForCausalLM": granite.granite_moe_hybrid,
    "Glm4MoeForCausalLM": glm.glm4_moe,
}
