"""OpenAI's Responses API through its client, against a scripted scheduler."""

import json

import openai
import pytest

from tests.server.matching import REPLIES, admits
from tests.server.scripted import ARGUMENTS, CALLS, SCHEMA, TOKENIZER

ASK = {"model": "toy", "input": "Rain?", "tools": [{"type": "function", "name": "forecast", "parameters": SCHEMA}]}


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def streamed(**fields):
        """The final response must be what its events add up to."""
        with client.responses.stream(**fields) as stream:
            events = list(stream)
        final = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        items = [event.item.id for event in events if event.type == "response.output_item.done"]
        assert items == [item.id for item in final.output]
        deltas = (event.delta for event in events if event.type == "response.output_text.delta")
        assert "".join(deltas) == final.output_text
        return final

    return client.responses.create if request.param == "whole" else streamed


@pytest.mark.parametrize("dropped", ["content", "encrypted_content"])
def test_reasoning_and_calls_reach_the_client_and_come_back(create, script, dropped):
    script.text, script.cached = CALLS.replace("\n\n", "\n\nOn it.\n\n"), 5
    reply = create(**ASK, instructions="Be brief.", include=["reasoning.encrypted_content"])
    reasoning, _, *calls = reply.output
    assert (reasoning.content[0].text, reply.output_text, reply.status) == ("Two cities.", "On it.", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("forecast", each) for each in ARGUMENTS]
    assert (reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens) == (len(script.request.prompt), 5)
    assert reply.usage.output_tokens_details.reasoning_tokens == len(TOKENIZER.encode("Two cities.\n</think>"))

    earlier = script.prompt
    items = [reasoning.model_dump(exclude={dropped}), *(item.to_dict() for item in reply.output[1:])]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Wet."} for call in calls]
    question = {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]}
    create(**ASK | {"input": [{"role": "developer", "content": "Be brief."}, question, *items, *results]})
    assert script.prompt.startswith(earlier + script.text + "<|im_end|>\n<|im_start|>user\n<tool_response>\nWet.\n")


def test_an_answer_that_is_cut_is_incomplete_and_has_no_call(create, script):
    script.text, script.finish = CALLS[:70], "length"
    reply = create(**ASK, max_output_tokens=50)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert ([item.type for item in reply.output], script.request.max_tokens) == (["reasoning", "message"], 50)


def test_the_tools_that_codex_offers(create, script):
    lookup = {"type": "function", "name": "find", "parameters": {"type": "object", "properties": {}}}
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "syntax": "lark", "definition": "G"}},
        {"type": "namespace", "name": "docs", "description": "", "tools": [lookup]},
    ]
    script.text = (
        "<tool_call>\n<function=apply_patch>\n<parameter=input>\n*** Begin\n+1\n</parameter>\n</function>\n"
        "</tool_call>\n<tool_call>\n<function=docs.find>\n</function>\n</tool_call>"
    )
    request = ASK | {"tools": tools, "reasoning": {"effort": "none"}, "store": False, "prompt_cache_key": "k"}
    patch, find = create(**request).output
    assert (patch.type, patch.input, find.namespace, find.name) == ("custom_tool_call", "*** Begin\n+1", "docs", "find")
    assert "web_search" not in script.prompt

    earlier = script.prompt
    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done."}
    create(**request | {"input": [{"role": "user", "content": "Rain?"}, patch.to_dict(), find.to_dict(), result]})
    assert script.prompt.startswith(earlier + script.text)


@pytest.mark.parametrize(
    "fields, expected",
    [
        ({"tool_choice": "required"}, [True, True, False]),
        ({"tool_choice": {"type": "function", "name": "forecast"}}, [True, False, False]),
        ({"text": {"format": {"type": "json_schema", "name": "n", "schema": {"const": "fixed"}}}}, [True, True, True]),
    ],
)
def test_a_constraint_reaches_the_scheduler(client, script, fields, expected):
    script.text = CALLS
    client.responses.create(**ASK, **fields, extra_body={"cache_salt": "mine"})
    assert [admits(script.request, text) for text in REPLIES] == [*expected, False]
    assert script.request.salt == "mine"


@pytest.mark.parametrize(
    "fields, kind",
    [
        ({}, "reasoning_summary_text"),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, "reasoning_summary_text"),
        ({"reasoning": {"effort": "low"}}, "reasoning_text"),
        ({"reasoning": {}}, "reasoning_text"),
    ],
)
def test_thinking_streams_once_in_the_events_that_the_request_asks_for(client, script, fields, kind):
    script.text = "Let me see.</think>Yes."
    with client.responses.stream(model="toy", input="Rain?", **fields) as stream:
        deltas = [event for event in stream if "reasoning" in event.type and event.type.endswith(".delta")]
        thinking = stream.get_final_response().output[0]
    assert {event.type for event in deltas} == {f"response.{kind}.delta"}
    assert "".join(event.delta for event in deltas) == thinking.content[0].text == "Let me see."
    assert [part.text for part in thinking.summary] == ["Let me see."] * ("summary" in kind)


def test_a_response_has_every_field_that_open_responses_requires(http, script):
    tools = [{"type": "function", "name": "f"}]
    response = http.post("/v1/responses", json={"input": "a", "tools": tools, "reasoning": {}, "text": {}}).json()
    required = """id object created_at completed_at status incomplete_details model previous_response_id instructions
    output error tools tool_choice truncation parallel_tool_calls text top_p presence_penalty frequency_penalty
    top_logprobs temperature reasoning usage max_output_tokens max_tool_calls store background service_tier metadata
    safety_identifier prompt_cache_key"""
    assert response.keys() == set(required.split())
    assert response["tools"][0].keys() == {"type", "name", "description", "parameters", "strict"}
    assert (response["reasoning"].keys(), response["text"]) == ({"effort", "summary"}, {"format": {"type": "text"}})


@pytest.mark.parametrize(
    "fields, complaint",
    [
        ({"conversation": "conv_1"}, "Use previous_response_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "no vision tower"),
        ({"tools": [{"type": "function"}]}, r"tools\[0\]"),
    ],
)
def test_what_cannot_be_done_is_refused(client, script, fields, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        client.responses.create(**ASK | fields)


def test_a_failure_ends_the_stream_with_a_failed_response(client, script):
    script.text, script.finish = "So far", "failed"
    *_, last = client.responses.create(**ASK, stream=True)
    assert (last.type, "not finite" in last.response.error.message) == ("response.failed", True)
