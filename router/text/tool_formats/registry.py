"""Lists the formats. Detection tries them in this order."""

from nanoserve.router.text.tool_formats import (
    deepseek,
    gemma4,
    glm,
    granite3,
    harmony,
    hermes,
    llama3,
    mistral,
    phi4_mini,
    qwen_xml,
    reasoning,
)
from nanoserve.router.text.tool_formats.tool_format import ToolFormat

# The keys are the values of the `tool_format` setting.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": hermes.CALLS,
    "llama3": llama3.CALLS,
    "qwen_xml": qwen_xml.CALLS,
    "gemma4": gemma4.CALLS,
    "harmony": harmony.CALLS,
    "mistral": mistral.LIST_CALLS,
    "mistral_args": mistral.ARGS_CALLS,
    "glm": glm.CALLS,
    "deepseek_v3": deepseek.V3_CALLS,
    "deepseek_v3_1": deepseek.V3_1_CALLS,
    "deepseek_v3_2": deepseek.V3_2_CALLS,
    "deepseek_v4": deepseek.V4_CALLS,
    "deepseek_v4_1": deepseek.V4_1_CALLS,
    "granite3": granite3.CALLS,
    "phi4_mini": phi4_mini.CALLS,
}

REASONING_FORMATS: dict[str, reasoning.ReasoningFormat] = {
    "think": reasoning.THINK,
    "mistral": mistral.REASONING,
    "gemma4": gemma4.REASONING,
    "harmony": harmony.REASONING,
    "muse": reasoning.MUSE,
    "inkling": reasoning.INKLING,
}
