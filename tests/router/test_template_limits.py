"""A chat template's loops, strings and time are bounded, far above what real templates need."""

import pytest

from nanoserve import Chat, NanoserveError
from nanoserve.router.text.chat import render_limits
from nanoserve.router.text.chat.jinja_sandbox import render_template
from tests.router.test_real_formats import FOLDER, NAMES, TOOLS, assistant
from tests.support.formats import TemplateOnlyModel

USER = {"role": "user", "content": "question"}
ANSWER = {"role": "assistant", "content": "answer"}
SHOWS_MESSAGES = "{% for each in messages %}{{ each.content }}{% endfor %}"


def doubling(start, step):
    loop = f"{{% for _ in range(99) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}"


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in text %}{% for b in text %}{% for c in text if 0 %}{% endfor %}{% endfor %}"
        "{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{f(60)}}",
    ],
)
def test_a_template_that_loops_is_stopped(source):
    with pytest.raises(NanoserveError, match=r"loops more than 1\d\d,\d+ times") as caught:
        render_template(source, {"text": "a" * 200})
    assert (caught.value.reason, caught.value.field) == ("CHAT_TEMPLATE", "messages")


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**10 }}",
        "{{ size * [0] }}",
        "{{ 'a' | center(10000000000) }}",
        "{{ text.ljust(size) }}",
        "{{ [1, 2] | tojson(indent=size) }}",
        "{{ ('\n' * 1000) | indent(1000, blank=true) }}",
        "{{ text | replace('a', text) }}",
        "{{ text.replace('', text) }}",
        "{{ text | join(text) }}",
        "{{ text.join(text) }}",
        "{% set all %}{% for _ in text %}{{ text }}{% endfor %}{% endset %}",
        "{% for _ in text %}" + "b" * 200 + "{% endfor %}",
        doubling("'a'", "n.x + n.x"),
        doubling("'a'", "n.x ~ n.x"),
        doubling("'a'", "'{0}{0}'.format(n.x)"),
        doubling("[1]", "n.x + n.x"),
    ],
)
def test_a_template_cannot_build_a_huge_string(source, monkeypatch):
    monkeypatch.setattr(render_limits, "_MAX_LENGTH", 100_000)
    with pytest.raises(NanoserveError, match="longer than 100,000"):
        render_template(source, {"text": "a" * 1000, "size": 10**12})


@pytest.mark.parametrize("source", ["{{ 9 ** (9 ** 9) }}", doubling(3, "n.x * n.x")])
def test_a_template_cannot_build_a_huge_number(source):
    with pytest.raises(NanoserveError, match="a number is too large"):
        render_template(source, {})


def test_slow_steps_run_into_a_time_limit_that_start_up_shares(monkeypatch):
    monkeypatch.setattr(render_limits, "_MAX_SECONDS", 0.05)
    slow = "{% set t = 'a' * 3000000 %}{% for _ in range(99999) %}{{ 'ab' in t }}{% endfor %}"
    model = TemplateOnlyModel(slow)
    with pytest.raises(NanoserveError, match=r"runs for more than 0\.05 s"):
        model.prepare(Chat([USER]))


def test_a_callers_argument_cannot_keep_a_template_looping():
    loop = "{% for _ in range(n or 0) %}{% for _ in range(n) %}{% endfor %}{% endfor %}"
    model = TemplateOnlyModel(loop + SHOWS_MESSAGES)
    assert model.prepare(Chat([USER], template_arguments={"n": 100}))
    with pytest.raises(NanoserveError, match="loops more than"):
        model.prepare(Chat([USER], template_arguments={"n": 99_999}))


def test_a_chat_that_keeps_its_template_looping_is_refused_or_truncated(monkeypatch):
    model = TemplateOnlyModel(
        "{% for _ in messages %}{% for _ in messages %}{% endfor %}{% endfor %}" + SHOWS_MESSAGES
    )
    monkeypatch.setattr(render_limits, "_MAX_STEPS", 200)
    messages = [USER, ANSWER] * 50 + [USER]
    with pytest.raises(NanoserveError, match="loops more than 200 times; send fewer"):
        model.prepare(Chat(messages))
    # A chat of n messages takes n * (n + 2) steps, so 13 are left.
    assert model.prepare(Chat(messages, drop_oldest_turns=True)).num_dropped_messages == 88


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if "_training" not in name][::4])
def test_a_real_template_needs_a_small_part_of_the_steps(name, monkeypatch):
    model = TemplateOnlyModel((FOLDER / f"{name}.jinja").read_text())
    chat = Chat([USER, ANSWER] * 100 + [USER])
    # Some of DeepSeek's templates show calls, but no tools.
    if model.pipeline.formats.tool_format and not name.startswith("deepseek"):
        result = {"role": "tool", "content": "done", "tool_call_id": "abcdefgh0"}
        turn = [USER, assistant([("write_all", {})]), result, ANSWER]
        chat = Chat(turn * 50 + [USER], tools=TOOLS)
    for limit in "_BASE_STEPS", "_STEPS_PER_VALUE", "_STEPS_PER_CHARACTER", "_MAX_STEPS":
        monkeypatch.setattr(render_limits, limit, getattr(render_limits, limit) // 10)
    assert model.pipeline.decode(model.pipeline.encode(chat)).count("question") > 50


def test_metering_keeps_a_text_marked_as_safe():
    source = "{% autoescape true %}{{ text|safe }}{{ text }}{% endautoescape %}"
    assert render_template(source, {"text": "<"}) == "<&lt;"
