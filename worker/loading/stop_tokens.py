"""Control tokens that end an answer in any model that has them, whatever its files list.

The makers list them in generation_config.json, which conversions and fine-tunes often leave out.
"""

STOP_TOKENS = (
    "<|return|>",  # gpt-oss
    "<|call|>",
    "<turn|>",  # Gemma 4
    "<|tool_response>",  # The model writes this after its calls, and the tool's result follows.
)
