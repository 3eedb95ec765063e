"""Histories as agents send them, through the official clients, on every protocol and with both templates."""

import re

import anthropic
import openai
import pytest

from flashover import SamplingParams
from flashover.checkpoint.opening import DEMO
from flashover.frontend.conversation import Conversation
from tests.server.scripted import TOKENIZER, Script

pytestmark = pytest.mark.slow

QUESTION = {"role": "user", "content": "Warm?"}


@pytest.fixture(params=["demo", "published"])
def script(request, api):
    script = Script(DEMO if request.param == "demo" else request.getfixturevalue("published"))
    api.open(script.frontend())
    return script


class Chat:
    def __init__(self, client):
        self.client = client

    def send(self, turns, system=None, length=99, user=None):
        start, named = [{"role": "system", "content": system}] if system else [], {"user": user} if user else {}
        self.client.chat.completions.create(model="toy", messages=start + turns, max_tokens=length, **named)

    def parts(self, role, *texts):
        return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}

    def calls(self, *calls):
        each = [{"id": id, "type": "function", "function": {"name": "f", "arguments": given}} for id, given in calls]
        return [{"role": "assistant", "tool_calls": each}]

    def result(self, id, text, **more):
        return {"role": "tool", "tool_call_id": id, "content": text, **more}


class Responses(Chat):
    def send(self, turns, system=None, length=99, user=None):
        fields = {"instructions": system, "max_output_tokens": length, "safety_identifier": user}
        self.client.responses.create(model="toy", input=turns, **fields)

    def parts(self, role, *texts):
        kind = "input_text" if role == "user" else "output_text"
        return {"role": role, "content": [{"type": kind, "text": text} for text in texts]}

    def calls(self, *calls):
        return [{"type": "function_call", "call_id": id, "name": "f", "arguments": given} for id, given in calls]

    def result(self, id, text, **more):
        return {"type": "function_call_output", "call_id": id, "output": text, **more}


class Messages(Chat):
    def send(self, turns, system=None, length=99, user=None):
        fields = {"system": system or "", "max_tokens": length, "metadata": {"user_id": user}}
        self.client.messages.create(model="toy", messages=turns, timeout=120, **fields)

    def calls(self, *calls):
        each = [{"type": "tool_use", "id": id, "name": "f", "input": given} for id, given in calls]
        return [{"role": "assistant", "content": each}]

    def result(self, id, text, **more):
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": text, **more}]}


@pytest.fixture(params=[Chat, Responses, Messages])
def talk(request):
    return request.param(request.getfixturevalue("claude" if request.param is Messages else "client"))


def results(script):
    return re.findall(r"<tool_response>\n(.*?)\n</tool_response>", script.prompt, re.DOTALL)


def test_results_are_rendered_in_the_order_of_their_calls(talk, script):
    none = "[This call has no result.]"
    for calls, sent, expected in [
        ("abc", "cab", ["a1", "b2", "c0"]),
        ("abc", "b", [none, "b0"]),
        ("ab", "aab", ["a0\n\na1", "b2"]),
        ("aa", "aa", ["a0", "a1"]),
        ("ab", "xy", ["x0", "y1"]),
        ("ab", "xa", ["a1", "x0"]),
    ]:
        answers = [talk.result(id, f"{id}{number}") for number, id in enumerate(sent)]
        talk.send([QUESTION, *talk.calls(*((id, "{}") for id in calls)), *answers])
        assert results(script) == expected


def test_results_keep_their_order_across_other_messages_and_turns(talk, script):
    a, b, c = ([*talk.calls((id, "{}"))] for id in "abc")
    talk.send([QUESTION, *a, *b, talk.result("b", "B"), QUESTION, talk.result("a", "A")])
    assert results(script) == ["A", "B"]
    talk.send([QUESTION, *a, QUESTION, *b, *c, talk.result("a", "A"), talk.result("c", "C"), talk.result("b", "B")])
    assert results(script) == ["B", "C", "A"]


def test_an_earlier_call_with_broken_arguments_still_gets_an_answer(talk, script):
    for arguments, shown in [
        ('{"cmd": "ls', {"cmd": "ls"}),
        ('"{\\"cmd\\": \\"ls\\"}"', {"cmd": "ls"}),
        ("ls -l", {"arguments": "ls -l"}),
        ("[1, 2]", {"arguments": "[1, 2]"}),
        ('{"cmd": "\\ud83d"}', {"arguments": '{"cmd": "\\ud83d"}'}),
        ("[" * 300, {"arguments": "[" * 300}),
        ("", {}),
        ("null", {}),
    ]:
        talk.send([QUESTION, *talk.calls(("a", arguments)), talk.result("a", "Bad call.")])
        assert dict(re.findall(r"<parameter=(\w+)>\n(.*)\n", script.prompt)) == shown


def test_parts_are_kept_apart(talk, script):
    talk.send([talk.parts("user", "48", "", "21"), talk.parts("assistant", "6", "9"), QUESTION])
    assert ("user\n48\n\n21<|im_end|>" in script.prompt, "\n6\n\n9<|im_end|>" in script.prompt) == (True, True)


def test_the_model_sees_that_a_call_failed(talk, script):
    answers = talk.result("a", "No.", is_error=True), talk.result("b", "Yes.", is_error=False)
    talk.send([QUESTION, *talk.calls(("a", "{}"), ("b", "{}")), *answers])
    assert results(script) == ["[Error: this call failed.]\nNo.", "Yes."]


def test_thinking_that_was_left_in_an_answer_is_one_block(talk, script):
    quoted = "Like so:\n```\n</think>\n```"
    for content, thinking, answer in [
        ("<think>\nGreet.\n</think>\n\nHi.", "Greet.", "Hi."),
        ("\n<think>Greet.</think>Hi.", "Greet.", "Hi."),
        ("Greet.\n</think>\n\nHi.", "Greet.", "Hi."),
        ("<think>\nGree", "Gree", ""),
        ("It ends at </think>.", "", "It ends at </think>."),
        (quoted, "", quoted),
    ]:
        talk.send([QUESTION, {"role": "assistant", "content": content}, QUESTION])
        assert f"assistant\n<think>\n{thinking}\n</think>\n\n{answer}<|im_end|>" in script.prompt


def test_thinking_that_is_sent_twice_is_shown_once(client, script):
    answer = {"role": "assistant", "content": "<think>\nGreet.\n</think>\n\nHi.", "reasoning_content": "Greet."}
    Chat(client).send([QUESTION, answer, QUESTION])
    assert script.prompt.count("Greet.") == 1


def test_thinking_that_was_begun_is_continued_as_thinking(claude, script):
    script.text, begun = " see.\n</think>\n\nYes.", {"role": "assistant", "content": "<think>\nLet me"}
    thinking, text = claude.messages.create(model="toy", max_tokens=99, messages=[QUESTION, begun]).content
    assert script.prompt.endswith("<|im_start|>assistant\n<think>\nLet me")
    assert (thinking.thinking, text.text) == (" see.", "Yes.")


def test_the_work_of_tools_that_ran_elsewhere_is_passed_over(client, claude, script):
    kinds = "tool_search_call", "tool_search_output", "web_search_call", "mcp_list_tools", "local_shell_call"
    blocks = [{"type": kind} for kind in ("server_tool_use", "web_search_tool_result", "mcp_tool_use")]
    answer = Chat(None).parts("assistant", "Yes.")
    for talk, history in [
        (Responses(client), [*({"type": kind, "id": "1"} for kind in kinds), answer]),
        (Messages(claude), [answer | {"content": blocks + answer["content"]}]),
    ]:
        talk.send([QUESTION, answer, QUESTION])
        expected = script.prompt
        talk.send([QUESTION, *history, QUESTION])
        assert script.prompt == expected


def test_tools_that_an_item_adds_are_offered(client, script):
    added = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "forecast"}]}
    Responses(client).send([added, QUESTION])
    assert "forecast" in script.prompt


def test_a_length_past_the_context_shrinks(talk, script):
    talk.send([QUESTION], length=32_000)
    assert len(script.request.prompt) + script.request.max_tokens == 4096


def test_a_length_past_the_context_shrinks_for_the_engine_too():
    (choice,) = Script().frontend().chat(Conversation([QUESTION]), SamplingParams(max_tokens=32_000)).choices
    assert len(choice.request.prompt) + choice.request.max_tokens == 4096


@pytest.mark.parametrize("digits", [5000, 100_000])
def test_a_prompt_past_the_context_is_refused_in_the_words_that_clients_match(talk, script, digits):
    words = r"This model's maximum context length is 4096 tokens\. However, your messages resulted in (about )?\d+ "
    own = {Chat: "", Responses: "exceeds the context window.*", Messages: r"prompt is too long: \d+ tokens > 4096.*"}
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as refusal:
        talk.send([{"role": "user", "content": "7" * digits}])
    assert re.search(own[type(talk)] + words, refusal.value.response.json()["error"]["message"])


def test_the_scheduler_learns_the_user_and_where_the_system_prompt_ends(talk, script):
    talk.send([QUESTION], system="Be brief.", user="ann")
    request = script.request
    assert request.user == "ann"
    assert b"".join(map(TOKENIZER.spell, request.prompt[: request.common])).endswith(b"Be brief.<|im_end|>\n")
    talk.send([QUESTION], user="ann")
    assert b"Warm?" not in b"".join(map(TOKENIZER.spell, script.request.prompt[: script.request.common]))


def test_a_plain_completion_has_nothing_in_common_with_another_user_s(http, script):
    http.post("/v1/completions", json={"prompt": "<|im_start|>system\nA<|im_start|>", "user": 7}).raise_for_status()
    assert (script.request.user, script.request.common) == ("7", 0)
