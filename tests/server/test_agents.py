"""What agents do, through the official clients and the real engine, with speculation and prefix reuse as they come."""

import json

import anthropic
import httpx
import jsonschema_rs
import pytest

from tests.server.test_constraints import TRIP, tool
from tools.soak import soak

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city."}
QUESTION = {"role": "user", "content": "What's the weather in Nairobi?"}
RESULT = '{"temperature": 23, "condition": "cloudy"}'
GREEDY = {"model": "demo", "temperature": 0}


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0) as client:
        yield client


def test_a_tool_turn_in_chat_completions(server):
    request = GREEDY | {"tools": [tool("get_weather", CITY, description=WEATHER["description"])]}
    first = server.client.chat.completions.create(messages=[QUESTION], **request)
    (call,) = (message := first.choices[0].message).tool_calls
    assert json.loads(call.function.arguments) == {"city": "Nairobi"}
    turns = [QUESTION, message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    second = server.client.chat.completions.create(messages=turns, **request)
    assert "23" in second.choices[0].message.content


def test_a_tool_turn_in_responses(server):
    request = GREEDY | {"tools": [{"type": "function", "parameters": CITY, **WEATHER}], "store": False}
    *items, call = server.client.responses.create(input=[QUESTION], **request).output
    assert json.loads(call.arguments) == {"city": "Nairobi"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "23" in server.client.responses.create(input=[QUESTION, *items, call, result], **request).output_text


def test_a_tool_turn_in_messages_hits_the_cache_though_the_billing_header_changes(claude, server):
    def create(stamp, *turns):
        blocks = f"x-anthropic-billing-header: cch={stamp}", "You are a helpful assistant. " * 30
        return claude.messages.create(
            model="demo",
            max_tokens=200,
            system=[{"type": "text", "text": text} for text in blocks],
            messages=[QUESTION, *turns],
            tools=[{"input_schema": CITY, **WEATHER}],
            tool_choice={"type": "auto" if turns else "any"},
            extra_body={"temperature": 0},
        )

    hits, first = server.metric("prefix_cache_hits_total"), create("1a")
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": RESULT}
    second = create("2b", {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]})
    assert second.usage.cache_read_input_tokens > 0.9 * first.usage.input_tokens
    assert server.metric("prefix_cache_hits_total") - hits >= second.usage.cache_read_input_tokens


def test_a_late_system_message_hits_the_cache_without_the_thinking_but_not_under_another_salt(server):
    def usage(messages, salt):
        more = {"max_tokens": 4, "extra_body": {"cache_salt": salt}}
        reply = server.client.chat.completions.create(messages=messages, **GREEDY, **more).usage
        return reply.prompt_tokens, reply.prompt_tokens_details.cached_tokens

    start = [{"role": "developer", "content": "Be brief. " * 80}, {"role": "user", "content": "Hello!"}]
    later = [*start, {"role": "assistant", "content": "Hi."}, {"role": "system", "content": "Be kind."}, QUESTION]
    length, cached = usage(start, "one")
    assert (cached, usage(later, "two")[1]) == (0, 0)
    assert usage(later, "one")[1] > 0.9 * length


@pytest.mark.parametrize("effort", ["none", "high"])
def test_a_required_call_is_valid_though_the_model_never_saw_the_tool(server, effort):
    request = {"tools": [tool("trip", TRIP)], "tool_choice": "required", "parallel_tool_calls": False}
    messages, rounds = [{"role": "user", "content": "What is 47 + 38?"}], server.metric("draft_rounds_total")
    with server.client.chat.completions.stream(
        messages=messages, reasoning_effort=effort, **request, **GREEDY
    ) as events:
        (choice,) = events.get_final_completion().choices
    assert server.metric("draft_rounds_total") > rounds
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "trip")
    jsonschema_rs.validate(TRIP, json.loads(call.function.arguments))


def test_a_schema_holds_at_any_temperature(server):
    reply = server.client.chat.completions.create(
        model="demo",
        messages=[QUESTION],
        reasoning_effort="none",
        response_format={"type": "json_schema", "json_schema": {"name": "trip", "schema": TRIP}},
        n=3,
        seed=0,
        temperature=20,
        top_p=1,
        extra_body={"top_k": -1},
    )
    for choice in reply.choices:
        jsonschema_rs.validate(TRIP, json.loads(choice.message.content))
    assert len({choice.message.content for choice in reply.choices}) > 1


def test_a_choice_and_a_bias(server):
    def text(**fields):
        return server.post("/v1/completions", json={"prompt": "Once", **GREEDY, **fields}).json()["choices"][0]["text"]

    assert text(structured_outputs={"choice": ["a/b (c)", "[d.]"]}) in ("a/b (c)", "[d.]")
    (token,) = server.post("/tokenize", json={"prompt": "Q"}).json()["tokens"]
    assert text(logit_bias={token: 100}, max_tokens=5) == "QQQQQ"


def test_metrics_tell_of_the_boot(server):
    phases = httpx.get(f"{server.url}/status", headers={"x-api-key": server.key}, timeout=120).json()["phases"]
    assert phases["Loading layers"] == server.metric("boot_phase_seconds", phase="Loading layers") > 0
    assert sum(phases.values()) == pytest.approx(server.metric("boot_seconds"))


@pytest.mark.slow
def test_a_short_soak(server):
    result = soak(server.url, server.process.pid, requests=120, clients=24, key=server.key)
    # The runner's allocator settles only over far more requests than these, so memory is for the full run to judge.
    assert [problem for problem in result.problems() if "memory" not in problem] == []
    assert result.outcomes["answered"] > 60
    assert result.outcomes["cancelled"] > 0
    assert "Traceback" not in server.log and "A request failed" not in server.log
