"""Sample tools, and a small model whose tokenizer and template know tool calls and reasoning."""

from pathlib import Path

import tokenizers

from tests.support.checkpoints import VOCAB_SIZE, save_checkpoint
from tests.support.local import ROOT

TOOL_TEMPLATE = ROOT / "examples/chatml_tools.jinja"
THINK, END_THINK, CALL, END_CALL = range(VOCAB_SIZE, VOCAB_SIZE + 4)
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
PICTURE = [
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "What is this?"},
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        ],
    }
]


def tool(name, **properties):
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    function = {"name": name, "description": "Does it.", "parameters": schema}
    return {"type": "function", "function": function}


TOOLS = [
    tool("weather", city={"enum": ["Paris", 'Zü"}rich']}, days={"enum": [1, 2]}),
    tool("lamp", on={"type": "boolean"}),
]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}


def named(name):
    return {"type": "function", "function": {"name": name}}


def save_thinking_checkpoint(folder):
    save_checkpoint(folder, vocab_size=VOCAB_SIZE + 4, max_position_embeddings=4096)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    ending = (
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
        "{% elif always_think %}<think>\n{% endif %}"
    )
    Path(folder, "chat_template.jinja").write_text(TOOL_TEMPLATE.read_text() + ending)
    return str(folder)
