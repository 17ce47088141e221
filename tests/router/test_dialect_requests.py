"""What the bodies of Responses and Messages calls mean, as chats."""

import math
import re

import pytest

from nanoserve import Chat, NanoserveError
from nanoserve.router.api.anthropic.requests import parse_messages_call
from nanoserve.router.api.anthropic.signatures import make_signature
from nanoserve.router.api.responses.requests import parse_responses_call
from tests.support.agent_requests import CLAUDE_CODE, CODEX, PATH_SCHEMA
from tests.support.tools import QUESTION, named


def responses_chat(**body):
    return parse_responses_call({"input": "Hi"} | body).request.prompt


def messages_chat(*messages, **body):
    return parse_messages_call({"messages": [*QUESTION, *messages]} | body).request.prompt


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_names(chat):
    return [tool["function"]["name"] for tool in chat.tools]


def test_a_request_of_codex():
    chat = parse_responses_call(CODEX).request.prompt
    calls = [call("call_1", "files__read", path="notes"), call("call_2", "patch", input="+a\n")]
    answer = {"content": "I will look.", "reasoning_content": "Look first.", "tool_calls": calls}
    expected = [
        {"role": "developer", "content": parts("Write code.")},
        {"role": "developer", "content": parts("You have no skills.", "You may read files.")},
        {"role": "user", "content": parts("The shell is bash.")},
        {"role": "user", "content": parts("Fix the notes.")},
        {"role": "assistant", **answer},
        {"role": "tool", "tool_call_id": "call_1", "content": "b"},
        {"role": "tool", "tool_call_id": "call_2", "content": parts("Patched.")},
    ]
    assert chat.messages == Chat(expected).messages
    assert tool_names(chat) == ["run", "patch", "files__read", "files__delete"]
    run, patch, read, delete = (tool["function"] for tool in chat.tools)
    assert run == {"name": "run", "description": "Does it.", "parameters": PATH_SCHEMA}
    assert patch["parameters"]["properties"] == {"input": {"type": "string"}}
    assert patch["description"].endswith("lark grammar:\nstart: /[+-].*/")
    assert (read["description"], delete["description"]) == ("For files.\n\nDoes it.", "Does it.")


def test_a_request_of_claude_code():
    chat = parse_messages_call(CLAUDE_CODE).request.prompt
    calls = [call("call_1", "Read", path="notes"), call("call_2", "Find", path="Fetch")]
    answer = {"content": "I will look.", "reasoning_content": "Look first.", "tool_calls": calls}
    found = parts("The tool Fetch can now be called.")
    expected = [
        {"role": "system", "content": parts("You are an agent.", "Write code.")},
        {"role": "user", "content": parts("Sign no commits.", "Fix the notes.")},
        {"role": "system", "content": "The shell is bash."},
        {"role": "assistant", **answer},
        {"role": "tool", "tool_call_id": "call_1", "content": "Error: No such file."},
        {"role": "tool", "tool_call_id": "call_2", "content": found},
        {"role": "user", "content": parts("Go on.")},
    ]
    assert chat.messages == Chat(expected).messages
    assert tool_names(chat) == ["Read", "Find", "Fetch"]
    assert (chat.reasoning_effort, chat.continue_final_message) == ("high", False)


def test_a_choice_among_the_tools_of_a_response():
    read = {"type": "function", "namespace": "files", "name": "read"}
    assert responses_chat(tools=CODEX["tools"], tool_choice=read).tool_name == "files__read"
    allowed = [read, {"type": "custom", "name": "patch"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    item = {"type": "additional_tools", "role": "developer", "tools": CODEX["tools"]}
    chat = responses_chat(input=[item, *QUESTION], tool_choice=choice)
    assert (chat.allowed_tools, chat.tool_choice) == (["files__read", "patch"], "required")
    assert chat.tools == responses_chat(input=[item, *QUESTION]).tools


def test_a_reference_to_reasoning_counts_as_leaving_it_out():
    reference = {"type": "item_reference", "id": "rs_1"}
    assert responses_chat(input=[*QUESTION, reference]) == Chat(QUESTION)


def test_a_choice_among_the_tools_of_a_message():
    tools = CLAUDE_CODE["tools"]
    chat = messages_chat(
        tools=tools, tool_choice={"type": "any", "disable_parallel_tool_use": True}
    )
    assert (chat.tool_choice, chat.parallel_tool_calls) == ("required", False)
    chat = messages_chat(tools=tools, tool_choice={"type": "tool", "name": "Unused"})
    assert chat.tool_choice == named("Unused")


def test_system_messages_change_the_tools_and_the_effort_and_expire():
    added = {"name": "New", "input_schema": PATH_SCHEMA, "input_examples": [{"path": "é"}]}
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "Read"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "Fetch"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": added}},
    ]
    chat = messages_chat(
        {"role": "system", "content": changes, "output_config": {"effort": "low"}},
        {"role": "system", "content": "Old", "clear_at": "next_user_message"},
        {"role": "user", "content": "More"},
        {"role": "system", "content": "New", "clear_at": "next_user_message"},
        tools=CLAUDE_CODE["tools"],
        output_config={"effort": "max"},
    )
    assert (tool_names(chat), chat.reasoning_effort) == (["Find", "Fetch", "New"], "low")
    assert chat.tools[-1]["function"]["description"] == 'Example input: {"path": "é"}'
    assert [message["content"] for message in chat.messages[1:]] == ["More", "New"]


@pytest.mark.parametrize(
    ("body", "effort"),
    [
        ({}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "high"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, "none"),
    ],
)
def test_thinking_sets_the_effort(body, effort):
    assert messages_chat(**body).reasoning_effort == effort


@pytest.mark.parametrize(
    ("keep", "expected"),
    [("all", ["é", None, "b"]), ({"type": "thinking_turns", "value": 1}, [None, None, "b"])],
)
def test_earlier_thinking_is_read_from_signatures_and_can_be_cleared(keep, expected):
    messages = []
    for text, signature in ("", make_signature("é")), ("", "another server's"), ("b", "x"):
        block = {"type": "thinking", "thinking": text, "signature": signature}
        messages += [{"role": "assistant", "content": [block, *parts("Yes")]}, *QUESTION]
    edits = [{"type": "clear_thinking_20251015", "keep": keep}]
    chat = messages_chat(*messages, context_management={"edits": edits})
    assert [message.get("reasoning_content") for message in chat.messages[1::2]] == expected


def test_the_thinking_of_a_turn_is_kept_across_its_tool_calls():
    def step(thought):
        thinking = {"type": "thinking", "thinking": thought}
        use = {"type": "tool_use", "id": thought, "name": "Read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": thought}
        return [{"role": "assistant", "content": [thinking, use]}, *user_says(result)]

    messages = [*step("a"), *QUESTION, *step("b"), *step("c")]
    edits = [{"type": "clear_thinking_20251015"}]
    chat = messages_chat(*messages, context_management={"edits": edits})
    answers = [message for message in chat.messages if message["role"] == "assistant"]
    assert [answer.get("reasoning_content") for answer in answers] == [None, "b", "c"]


def test_the_blocks_of_one_answer_become_one_message():
    def thought(text):
        return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}

    texts = [{"role": "assistant", "content": text} for text in ("One", "Two")]
    chat = responses_chat(input=[*QUESTION, thought("a"), texts[0], thought("b"), texts[1]])
    answer = {"role": "assistant", "content": parts("One", "Two"), "reasoning_content": "a\n\nb"}
    assert chat == Chat([*QUESTION, answer])


def test_only_a_last_answer_with_text_is_a_prefill():
    assert messages_chat({"role": "assistant", "content": "It is"}).continue_final_message
    assert messages_chat({"role": "assistant", "content": ""}) == Chat(QUESTION)
    answered = messages_chat({"role": "assistant", "content": "It is"}, *user_says())
    assert answered.messages[-1] == {"role": "user", "content": ""}
    assert not answered.continue_final_message
    # Claude Code counts the tokens of conversations that end with a call.
    assert not messages_chat(CLAUDE_CODE["messages"][2]).continue_final_message


def user_says(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"background": True}, "background is not supported"),
        ({"tools": [{"type": "file_search"}]}, "tools[0] is the built-in tool 'file_search'"),
        ({"tools": [{"type": "web_search"}]}, 'set web_search = "disabled"'),
        ({"tools": [named("f")]}, "tools[0] cannot have 'function'"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice.name must be"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs are not supported"),
        ({"input": []}, "no input"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "when store is false"),
        ({"input": [{"id": "msg_1"}]}, "when store is false"),
        ({"tools": [CODEX["tools"][2] | {"name": "n" * 129}]}, "namespace has 129 characters"),
        ({"metadata": {"a": "a" * (1 << 20)}}, "the JSON of metadata has 1,048,584 characters"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type must be"),
        (
            {"input": [{"type": "function_call_output", "call_id": 1, "output": ""}]},
            "input[0].call_id must",
        ),
        ({"input": user_says({"type": "input_image", "image_url": "SECRET"})}, "'input_image'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema must be"),
        ({"text": {"verbosity": math.nan}}, "each value in text must be"),
        ({"max_output_tokens": 0}, "max_output_tokens must be"),
        ({"messages": QUESTION}, "cannot have 'messages'"),
    ],
)
def test_what_a_response_refuses_is_named(body, words):
    with pytest.raises(NanoserveError, match=re.escape(words)) as caught:
        responses_chat(**body)
    assert "SECRET" not in caught.value.message


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tools": [{"type": "web_search_20250305"}]}, "built-in tool 'web_search_20250305'"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema must be"),
        ({"tools": CLAUDE_CODE["tools"] * 2}, "two of the same name"),
        ({"mcp_servers": []}, "cannot have 'mcp_servers'"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"thinking": {"type": "on"}}, "thinking.type must be"),
        ({"stop_sequences": [1]}, "stop_sequences[0] must be"),
        ({"messages": [QUESTION[0] | {"clear_at": "next_user_message"}]}, "[0].clear_at must be"),
        ({"messages": [], "system": "Hi"}, "messages must be"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role must be"),
        ({"messages": user_says({"type": "image", "source": "SECRET"})}, "content[0].type must"),
    ],
)
def test_what_a_message_refuses_is_named(body, words):
    with pytest.raises(NanoserveError, match=re.escape(words)) as caught:
        messages_chat(**body)
    assert "SECRET" not in caught.value.message
