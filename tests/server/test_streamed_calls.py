"""Arguments that arrive as they are written, through each protocol's own client."""

import json

import anthropic
import openai
import pytest

from tests.server.scripted import ASK, SCHEMA

CITY = 'Llanfair "pwll"\n' * 12 + "gogogoch"
CALL = f"<tool_call>\n<function=forecast>\n<parameter=days>\n3\n</parameter>\n<parameter=city>\n{CITY}"
END = "\n</parameter>\n</function>\n</tool_call>"
WHOLE = json.dumps({"days": 3, "city": CITY})


def chat(client, claude):
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**ASK, stream=True)]
    calls = [call for choice in choices for call in choice.delta.tool_calls or ()]
    assert {call.index for call in calls} == {0} and [bool(call.id) for call in calls[:2]] == [True, False]
    text = "".join(choice.delta.content or "" for choice in choices)
    return [call.function.arguments for call in calls], text, choices[-1].finish_reason == "length"


def responses(client, claude):
    tools = [{"type": "function", "name": "forecast", "parameters": SCHEMA}]
    *events, last = client.responses.create(model="toy", input="Rain?", tools=tools, stream=True)
    if last.type == "response.failed":
        raise RuntimeError(last.response.error.message)
    pieces = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    (call,) = [item for item in last.response.output if item.type == "function_call"]
    assert (call.arguments, call.status) == ("".join(pieces), last.response.status)
    return pieces, last.response.output_text, last.type == "response.incomplete"


def messages(client, claude):
    fields = {"tools": [{"name": "forecast", "input_schema": SCHEMA}], "thinking": {"type": "adaptive"}}
    with claude.messages.stream(model="toy", messages=ASK["messages"], max_tokens=999, **fields) as stream:
        pieces, final = [each.partial_json for each in stream if each.type == "input_json"], stream.get_final_message()
    text = "".join(block.text for block in final.content if block.type == "text")
    return pieces, text, final.stop_reason == "max_tokens"


@pytest.mark.parametrize("protocol", [chat, responses, messages])
def test_arguments_grow_and_are_closed_only_if_the_call_is_whole(protocol, client, claude, script):
    script.text = f"</think>Well.\n{CALL}{END}\nDone."
    pieces, text, cut = protocol(client, claude)
    assert ("".join(pieces), text, cut) == (WHOLE, "Well.\nDone.", False) and max(map(len, pieces)) < 30

    script.text, script.finish = f"</think>Well.\n{CALL}", "length"
    pieces, text, cut = protocol(client, claude)
    assert ("".join(pieces), text, cut) == (WHOLE.removesuffix('"}'), "Well.", True)

    script.finish = "stop"
    with pytest.raises((openai.APIError, anthropic.APIError, RuntimeError), match="arguments are incomplete"):
        protocol(client, claude)
    assert client.chat.completions.create(**ASK).choices[0].message.content == f"Well.\n{CALL}"


@pytest.mark.parametrize("finish", ["stop", "length"])
def test_a_custom_tool_s_text_grows_and_is_never_done_if_it_is_cut(client, script, finish):
    script.text = f"</think><tool_call>\n<function=patch>\n<parameter=input>\n{CITY}" + END * (finish == "stop")
    script.finish, tools = finish, [{"type": "custom", "name": "patch"}]
    events = list(client.responses.create(model="toy", input="Go", tools=tools, stream=True))
    pieces = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    done = [event.item.input for event in events if event.type == "response.output_item.done"]
    assert ("".join(pieces), len(pieces) > 20, done) == (CITY, True, [CITY] * (finish == "stop"))
