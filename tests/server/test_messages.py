"""Anthropic's client, against a scripted scheduler."""

import anthropic
import pytest

from tests.server.matching import REPLIES, admits
from tests.server.scripted import ARGUMENTS, CALLS, SCHEMA, TOKENIZER

HELLO = {"model": "toy", "messages": [{"role": "user", "content": "Rain?"}]}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
ASK = HELLO | THINKING | {"max_tokens": 2000, "tools": [{"name": "forecast", "input_schema": SCHEMA}]}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.fixture(params=["whole", "streamed"])
def create(request, claude):
    def streamed(**fields):
        with claude.messages.stream(**fields) as events:
            return events.get_final_message()

    return claude.messages.create if request.param == "whole" else streamed


def test_thinking_and_calls_reach_the_client_and_come_back(create, script):
    script.text, script.cached = CALLS.replace("\n\n", "\n\nOn it.\n\n"), 5
    reply = create(**ASK)
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Two cities.", "On it.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("forecast", each) for each in ARGUMENTS]
    usage = reply.usage.input_tokens, reply.usage.cache_read_input_tokens, reply.usage.output_tokens
    assert usage == (len(script.request.prompt) - 5, 5, len(TOKENIZER.encode(script.text)) + 1)

    earlier = script.prompt
    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "Wet."},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": [{"type": "text", "text": "Dry."}, PICTURE]},
        {"type": "text", "text": "Go on."},
    ]
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    create(**ASK | {"messages": ASK["messages"] + turns})
    assert script.prompt.startswith(earlier + script.text + "<|im_end|>\n<|im_start|>user\n<tool_response>\nWet.\n")
    assert "Dry.\n\n[The image was left out" in script.prompt
    assert "<|im_start|>user\nGo on.<|im_end|>" in script.prompt


@pytest.mark.parametrize(
    "finish, stops, expected",
    [
        ("stop", [], ("One. Two.", "end_turn", None)),
        ("length", [], ("One. Two.", "max_tokens", None)),
        ("stop", ["Three", " Tw"], ("One.", "stop_sequence", " Tw")),
    ],
)
def test_how_a_message_ends(create, script, finish, stops, expected):
    script.text, script.finish = "One. Two.", finish
    reply = create(**HELLO, max_tokens=99, stop_sequences=stops)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == expected
    assert script.prompt.endswith("</think>\n\n")  # thinking was not asked for


def test_a_billing_header_that_changes_leaves_the_prompt_as_it_was(claude, script):
    prompts = []
    for stamp in "cch=1a", "cch=2b":
        blocks = [f"x-anthropic-billing-header: {stamp}", "Be brief.", "Be kind."]
        system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in blocks]
        claude.messages.create(**HELLO, max_tokens=9, system=system)
        prompts.append(script.prompt)
    assert prompts[0] == prompts[1]
    assert prompts[0].startswith("<|im_start|>system\nBe brief.\n\nBe kind.<|im_end|>")


def test_a_final_assistant_s_message_is_continued(claude, script):
    claude.messages.create(**ASK | {"messages": [*ASK["messages"], {"role": "assistant", "content": '{"rain":'}]})
    assert script.prompt.endswith('Rain?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n{"rain":')


def test_tokens_are_counted_as_the_prompt_has_them_even_past_the_context(claude, script):
    claude.messages.create(**ASK, system="Be brief.")
    counted = claude.messages.count_tokens(**HELLO, **THINKING, tools=ASK["tools"], system="Be brief.")
    assert counted.input_tokens == len(script.request.prompt)
    long = {"model": "toy", "messages": [{"role": "user", "content": "7" * 5000}]}
    assert claude.messages.count_tokens(**long).input_tokens > 5000
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 50\d\d tokens > 4096 maximum"):
        claude.messages.create(**long, max_tokens=9)


def test_what_claude_code_sends_is_taken(claude, script):
    reply = claude.beta.messages.create(
        **HELLO | {"model": "claude-haiku-4-5"},
        max_tokens=16000,
        thinking={"type": "adaptive"},
        output_config={"effort": "max"},
        metadata={"user_id": "u"},
        extra_body={"context_management": {"edits": []}, "cache_salt": "mine"},
    )
    assert (reply.model, script.request.salt) == ("toy", "mine")
    assert script.request.max_tokens == 4096 - len(script.request.prompt)
    assert [model.id for model in claude.models.list()] == ["toy"]


@pytest.mark.parametrize(
    "fields, expected",
    [
        ({"tool_choice": {"type": "any"}}, [True, True, False]),
        ({"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}, [True, False, False]),
        ({"tool_choice": {"type": "tool", "name": "forecast"}}, [True, False, False]),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"const": "fixed"}}}}, [True, True, True]),
    ],
)
def test_a_constraint_reaches_the_scheduler(claude, script, fields, expected):
    script.text = CALLS
    claude.messages.create(**ASK, **fields)
    assert [admits(script.request, text) for text in REPLIES] == [*expected, False]


@pytest.mark.parametrize(
    "fields, complaint",
    [
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, r"messages\[0\].content\[0\] cannot be used"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "built-in tools"),
        ({"tool_choice": {"type": "tool", "name": "other"}}, "not in tools"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_a_refusal_has_anthropic_s_shape(claude, script, fields, complaint):
    with pytest.raises(anthropic.BadRequestError, match=complaint) as refusal:
        claude.messages.create(**ASK | fields)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_failure_is_an_api_error(create, script):
    script.text, script.finish = "So far", "failed"
    with pytest.raises(anthropic.APIStatusError, match="not finite") as failure:
        create(**ASK)
    assert failure.value.body["error"]["type"] == "api_error"
