"""Valid requests for each route, which between them use most of its fields."""

import json

from nanoserve.protos import inference_pb2 as pb
from tests.support.agent_requests import CLAUDE_CODE, CODEX
from tests.support.tools import QUESTION, TOOLS, named

SCHEMA = {
    "type": "object",
    "$defs": {"unit": {"enum": ["a", 2]}},
    "properties": {
        "text": {"type": "string", "minLength": 1, "maxLength": 4, "pattern": "^[a-z]+$"},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "level": {"type": ["number", "null"], "minimum": 1, "maximum": 2.5},
        "flags": {"type": "array", "items": {"const": True}, "maxItems": 3},
    },
    "required": ["unit"],
    "additionalProperties": False,
}
_SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 3, "n": 2}
_SAMPLING |= {"max_tokens": 4}
_PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
_PENALTIES |= {"min_tokens": 1, "max_tokens": 4, "stop": ["ab"], "stop_token_ids": [4]}
_PENALTIES |= {"bad_words": ["c"], "ignore_eos": True, "skip_special_tokens": False}
_LABELS = {"request_id": "r", "priority": 1, "cache_salt": "s"}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_SHORT = {"max_tokens": 4}
_STRICT = {"name": "f", "description": "Does it.", "parameters": SCHEMA, "strict": True}
_CALL = {"id": "c", "type": "function", "function": {"name": "lamp", "arguments": '{"on": true}'}}
_TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "ada"},
    {"role": "assistant", "content": "Hello", "reasoning_content": "Hm"},
    *QUESTION,
]
_TOOL_TURNS = [
    *QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "Done"},
]
_FORMAT = {"name": "s", "schema": SCHEMA, "strict": True}
_BLOCK_TURNS = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
_RERANK = {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "return_documents": True}

# The bodies by path. Any model that generates can answer these.
PLAIN_BODIES = {
    "/v1/completions": [
        {"prompt": "hé", "echo": True, "logprobs": 1, **_SAMPLING, **_LABELS},
        {"prompt": ["a", [1, 2]], "logit_bias": {"1": 1}, **_PENALTIES, **_STREAM},
        {
            "prompt": [1, 2, 3],
            "prompt_logprobs": 1,
            "return_token_ids": True,
            "user": "u",
            **_SHORT,
        },
        {"prompt": "abc", "truncate_prompt_tokens": 2, "truncation_side": "left", **_SHORT},
        {"prompt": "a", "allowed_token_ids": [1, 2], "first_token_target_ms": 9000.0, **_SHORT},
        {"prompt": "a", "guided_json": SCHEMA, **_SHORT},
        {"prompt": "a", "guided_regex": "[a-c]{2,9}", **_SHORT},
        {"prompt": "a", "guided_grammar": 'start: "a" B+\nB: /[0-9]/', **_SHORT},
        {"prompt": "a", "guided_grammar": 'root ::= "a" b+\nb ::= [0-9]', **_SHORT},
        {"prompt": "a", "structured_outputs": {"choice": ["yes", "no"]}, **_SHORT},
    ],
    "/v1/chat/completions": [
        {"messages": _TURNS, "logprobs": True, "top_logprobs": 2, **_SAMPLING, **_STREAM},
        {"messages": _TURNS[:3], "continue_final_message": True, **_PENALTIES, **_LABELS},
        {
            "messages": QUESTION,
            "response_format": {"type": "json_schema", "json_schema": _FORMAT},
            "chat_template_kwargs": {"enable_thinking": False},
            "truncation": "auto",
            "max_completion_tokens": 4,
        },
    ],
    "/v1/responses": [
        {"input": "Hi", "instructions": "Be brief.", "max_output_tokens": 4, "stream": True},
        {
            "input": [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}],
            "text": {"format": {"type": "json_schema", **_FORMAT}},
            "metadata": {"a": "b"},
            "truncation": "auto",
            "temperature": 0.5,
            "max_output_tokens": 4,
        },
    ],
    "/v1/messages": [
        {"messages": _BLOCK_TURNS, "system": "Be", "stop_sequences": ["a"], **_SHORT},
        {
            "messages": [*QUESTION, {"role": "assistant", "content": "It"}],
            "top_k": 3,
            "stream": True,
            **_SHORT,
        },
        {
            "messages": QUESTION,
            "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
            **_SHORT,
        },
    ],
    "/v1/messages/count_tokens": [{"messages": _BLOCK_TURNS, "system": "Be brief."}],
    "/tokenize": [
        {"prompt": "hé", "return_token_strs": True, "add_special_tokens": False},
        {"messages": _TURNS, "add_generation_prompt": False},
    ],
    "/detokenize": [{"tokens": [1, 200, 257], "model": "tiny"}],
}
# These need a template with tools and reasoning, or a model that embeds or reranks.
FURTHER_BODIES = {
    "/v1/chat/completions": [
        {"messages": _TOOL_TURNS, "tools": TOOLS, "tool_choice": named("lamp"), "max_tokens": 60},
        {
            "messages": QUESTION,
            "tools": [{"type": "function", "function": _STRICT}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "reasoning_effort": "none",
            "max_tokens": 60,
            **_STREAM,
        },
        {"messages": QUESTION, "functions": [_STRICT], "function_call": {"name": "f"}, **_SHORT},
    ],
    "/v1/responses": [
        CODEX | {"model": "tiny", "max_output_tokens": 40, "tool_choice": choice}
        for choice in ("required", {"type": "custom", "name": "patch"})
    ],
    "/v1/messages": [
        CLAUDE_CODE | {"model": "tiny", "max_tokens": 40, "tool_choice": choice}
        for choice in ({"type": "auto"}, {"type": "tool", "name": "Read"})
    ],
    "/v1/embeddings": [
        {"input": ["a", "the cat"], "encoding_format": "base64", "dimensions": 8, **_LABELS},
        {"input": [[2, 5, 3]], "model": "embedder", "truncate_prompt_tokens": 5, "prompt_name": ""},
        {"input": "a " * 300, "truncate": True},
    ],
    "/v1/rerank": [_RERANK | _LABELS, _RERANK | {"max_tokens_per_doc": 3, "rank_fields": ["text"]}],
    "/v2/rerank": [_RERANK | {"model": "reranker", "truncation": True}],
}

_CHAT = {"messages": QUESTION, "template_arguments_json": '{"a": 1}', "drop_oldest_turns": True}
_TOOL_CHAT = {
    "messages": [
        *QUESTION,
        {"role": "assistant", "tool_calls": [{"id": "c", "name": "f", "arguments_json": "{}"}]},
        {"openai_json": json.dumps(_TOOL_TURNS[-1])},
    ],
    "tools": [
        {"name": "f", "parameters_json": json.dumps(SCHEMA), "strict": True},
        {"openai_json": json.dumps(TOOLS[1])},
    ],
    "tool_choice": pb.TOOL_CHOICE_REQUIRED,
}
_GENERATIONS = [
    pb.GenerateRequest(prompt="hé", sampling=_SAMPLING | {"logprobs": 1}, **_LABELS),
    pb.GenerateRequest(token_ids={"ids": [1, 2]}, sampling=_PENALTIES | {"logit_bias": {1: 1}}),
    pb.GenerateRequest(chat=_CHAT, sampling=_SHORT | {"json_schema": json.dumps(SCHEMA)}),
    pb.GenerateRequest(prompt="a", sampling=_SHORT | {"seed": 1}, resume_token_ids=[7]),
    pb.GenerateRequest(
        prompt="a",
        sampling=_SAMPLING | {"regex": "[a-z]+"},
        resume_choices=[{"token_ids": [70]}, {"token_ids": [70], "is_finished": True}],
    ),
]
_TOOL_GENERATION = pb.GenerateRequest(chat=_TOOL_CHAT, sampling={"max_tokens": 40})
# The messages by method, in the same two groups.
PLAIN_MESSAGES = {
    "Generate": _GENERATIONS,
    "GenerateStream": _GENERATIONS,
    "Tokenize": [pb.TokenizeRequest(prompt="hé"), pb.TokenizeRequest(chat=_CHAT)],
    "Detokenize": [pb.DetokenizeRequest(token_ids=[1, 200])],
    "GetModelInfo": [pb.GetModelInfoRequest(model="tiny")],
}
FURTHER_MESSAGES = {
    "Generate": [_TOOL_GENERATION] * 2,
    "GenerateStream": [_TOOL_GENERATION] * 2,
    "Embed": [
        pb.EmbedRequest(inputs=[{"text": "a"}, {"token_ids": {"ids": [2, 5, 3]}}], dimensions=8)
    ],
    "Rerank": [pb.RerankRequest(query="a", documents=["b", "c"], top_n=1, truncate=True)],
}
