"""Bodies with the shape of those that Codex CLI 0.177 and Claude Code 2.1 send in a tool round."""

PATH_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}},
    "required": ["path"],
    "additionalProperties": False,
}
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}


def _input_message(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{len(texts)}", "role": role, "content": content}


def _function(name):
    fields = {"description": "Does it.", "strict": False, "parameters": PATH_SCHEMA}
    return {"type": "function", "name": name, **fields}


CODEX = {
    "model": "org/tiny",
    "stream": True,
    "input": [
        _input_message("developer", "Write code."),
        _input_message("developer", "You have no skills.", "You may read files."),
        _input_message("user", "The shell is bash."),
        _input_message("user", "Fix the notes."),
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [{"type": "summary_text", "text": "Look first."}],
            "content": None,
            "encrypted_content": None,
        },
        {
            "type": "message",
            "id": "msg_3",
            "status": "completed",
            "role": "assistant",
            "phase": "commentary",
            "content": [{"type": "output_text", "text": "I will look.", "annotations": []}],
        },
        {
            "type": "function_call",
            "id": "fc_1",
            "status": "completed",
            "call_id": "call_1",
            "namespace": "files",
            "name": "read",
            "arguments": '{"path": "notes"}',
        },
        {"type": "custom_tool_call", "call_id": "call_2", "name": "patch", "input": "+a\n"},
        {"type": "function_call_output", "id": "fco_1", "call_id": "call_1", "output": "b"},
        {
            "type": "custom_tool_call_output",
            "call_id": "call_2",
            "output": [{"type": "input_text", "text": "Patched."}],
        },
    ],
    "tools": [
        _function("run"),
        {
            "type": "custom",
            "name": "patch",
            "description": "Edits files.",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /[+-].*/"},
        },
        {
            "type": "namespace",
            "name": "files",
            "description": "For files.",
            "tools": [_function("read"), _function("delete")],
        },
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto"},
    "text": {"verbosity": "low"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a-session",
    "client_metadata": {"turn_id": "a-turn"},
}


def _tool(name, **options):
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **PATH_SCHEMA}
    return {"name": name, "description": "Does it.", "input_schema": schema, **options}


def _text(text, **options):
    return {"type": "text", "text": text, **options}


CLAUDE_CODE = {
    "model": "org/tiny",
    "messages": [
        {"role": "user", "content": [_text("Sign no commits."), _text("Fix the notes.")]},
        {"role": "system", "content": "The shell is bash."},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look first.", "signature": ""},
                _text("I will look."),
                {"type": "tool_use", "id": "call_1", "name": "Read", "input": {"path": "notes"}},
                {"type": "tool_use", "id": "call_2", "name": "Find", "input": {"path": "Fetch"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "call_1",
                    "content": "No such file.",
                    "is_error": True,
                },
                {
                    "type": "tool_result",
                    "tool_use_id": "call_2",
                    "content": [{"type": "tool_reference", "tool_name": "Fetch"}],
                },
                _text("Go on.", **EPHEMERAL),
            ],
        },
    ],
    "system": [
        _text("x-anthropic-billing-header: cc_version=1;"),
        _text("You are an agent.", **EPHEMERAL),
        _text("Write code.", **EPHEMERAL),
    ],
    "tools": [
        _tool("Read"),
        _tool("Find"),
        _tool("Fetch", defer_loading=True),
        _tool("Unused", defer_loading=True),
    ],
    "metadata": {"user_id": '{"session_id": "a-session"}'},
    "max_tokens": 32000,
    "thinking": {"type": "adaptive", "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
    "stream": True,
}
