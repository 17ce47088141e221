"""Agent frameworks, with their defaults, on a real model that chooses to call a tool."""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.servers import serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = "What is the weather in Paris?"
WEATHER = "It is 23 degrees and foggy."


@pytest.fixture(scope="module")
def server():
    # The clients set no temperature, and a test must not depend on chance.
    greedy = "--override-generation-config", '{"temperature": 0}'
    with serve(MODEL, "--max-seq-len", 1024, *greedy, ready_seconds=600) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    """This is all that a user has to set. Traces stay on this machine."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "LANGSMITH_", "LANGCHAIN_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.http}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.http)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


def assert_used_the_tool(cities, answer):
    assert cities == ["Paris"]
    assert "23" in answer


def check_agent(*runs):
    """Each of `runs` takes a tool, asks QUESTION, and returns the final answer."""

    async def check(run):
        cities = []

        def get_weather(city: str) -> str:
            """Returns the weather in a city."""
            cities.append(city)
            return WEATHER

        assert_used_the_tool(cities, await run(get_weather))

    async def check_all():
        await asyncio.gather(*map(check, runs))

    asyncio.run(check_all())


# The frameworks are imported in their tests, because that takes seconds, and the quick suite
# collects this file too.


def test_the_agents_sdk():
    from agents import Agent, Runner, function_tool

    def agent(tool):
        # The SDK reads the part of a name before a slash as a provider.
        return Agent(name="Forecaster", model=f"openai/{MODEL}", tools=[function_tool(tool)])

    async def whole(tool):
        return (await Runner.run(agent(tool), QUESTION)).final_output

    async def streamed(tool):
        result = Runner.run_streamed(agent(tool), QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    check_agent(whole, streamed)


@pytest.mark.parametrize("provider", ["openai-chat", "openai", "anthropic"])
def test_pydantic_ai(provider):
    from pydantic_ai import Agent

    async def whole(tool):
        return (await Agent(f"{provider}:{MODEL}", tools=[tool]).run(QUESTION)).output

    async def streamed(tool):
        async with Agent(f"{provider}:{MODEL}", tools=[tool]).run_stream(QUESTION) as result:
            return await result.get_output()

    check_agent(whole, streamed)


@pytest.mark.parametrize(
    ("provider", "options"),
    [("openai", {}), ("openai", {"use_responses_api": True}), ("anthropic", {})],
    ids=["chat", "responses", "messages"],
)
def test_langchain(provider, options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    async def run(tool, **streaming):
        model = init_chat_model(MODEL, model_provider=provider, **options, **streaming)
        result = await create_agent(model, [tool]).ainvoke({"messages": [("user", QUESTION)]})
        return result["messages"][-1].text

    check_agent(run, lambda tool: run(tool, streaming=True))


def test_vercels_ai_sdk(server, tmp_path):
    shutil.copytree(Path(__file__).with_name("vercel"), tmp_path, dirs_exist_ok=True)
    install = "npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--silent"
    subprocess.run(install, cwd=tmp_path, check=True)
    command = "node", "agent.mjs", f"{server.http}/v1", MODEL, QUESTION, WEATHER
    printed = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
    report = json.loads(printed.splitlines()[-1])
    assert "when store is false" in report["refusal"]
    assert report["secondAnswer"]
    results = report["results"]
    assert results.keys() == {"chat", "responses", "messages"}
    for whole, streamed in results.values():
        assert whole == streamed
        assert_used_the_tool(whole["cities"], whole["text"])
