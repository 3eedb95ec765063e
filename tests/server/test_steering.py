"""A budget for thinking, `min_tokens`, `bad_words`, grammars and the prompt's fields, with the demo and its drafts."""

import anthropic
import openai
import pytest

from tests.server.scripted import END, TOKENIZER

SUM = [{"role": "user", "content": "What is 47 + 38?"}]
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


def ask(server, messages, **more):
    fields = {"model": "demo", "messages": messages, "temperature": 0, "max_tokens": 60, "return_token_ids": True}
    response = server.post("/v1/chat/completions", json=fields | more)
    assert response.status_code == 200, response.text
    reply = response.json()
    return reply["choices"][0], reply["usage"]


@pytest.mark.parametrize("budget", [0, 3, 6, 7, 8, 9])
def test_thinking_is_closed_at_its_budget_and_the_answer_follows(server, budget):
    free, spent = ask(server, SUM)
    assert spent["completion_tokens_details"]["reasoning_tokens"] > 9
    cut, usage = ask(server, SUM, thinking_token_budget=budget)
    count = max(budget, 2)
    assert usage["completion_tokens_details"]["reasoning_tokens"] == count and cut["message"]["content"]
    assert cut["token_ids"][:count] == free["token_ids"][: count - 2] + TOKENIZER.encode("\n</think>")


def test_a_budget_that_is_not_reached_changes_nothing(server):
    free, usage = ask(server, SUM)
    thought = usage["completion_tokens_details"]["reasoning_tokens"]
    for budget in -1, thought, thought + 1, thought + 2, thought + 5, 32000:
        assert ask(server, SUM, thinking_token_budget=budget)[0] == free
    assert (
        ask(server, SUM, thinking_token_budget=0, reasoning_effort="none")[0]
        == ask(server, SUM, reasoning_effort="none")[0]
    )


def test_a_budget_holds_with_a_schema_and_on_anthropic_s_route(server):
    choice, usage = ask(server, SUM, thinking_token_budget=5, guided_choice=["yes", "no"])
    assert (usage["completion_tokens_details"]["reasoning_tokens"], choice["message"]["content"]) in [
        (5, "yes"),
        (5, "no"),
    ]
    claude, more = anthropic.Anthropic(base_url=server.url, api_key=server.key), {"extra_body": {"temperature": 0}}
    thinking = {"type": "enabled", "budget_tokens": 5}
    thought, answer = claude.messages.create(
        model="demo", messages=SUM, max_tokens=60, thinking=thinking, **more
    ).content
    assert 0 < len(TOKENIZER.encode(thought.thinking)) <= 3 and answer.text


def test_nothing_ends_an_answer_before_min_tokens(server):
    free, usage = ask(server, FRANCE, reasoning_effort="none")
    length = usage["completion_tokens"] - 1
    assert ask(server, FRANCE, reasoning_effort="none", min_tokens=length)[0] == free
    for least in length + 1, length + 6:
        tokens = ask(server, FRANCE, reasoning_effort="none", min_tokens=least, stop="capital of France")[0][
            "token_ids"
        ]
        assert tokens[:length] == free["token_ids"][:length] and len(tokens) > least and END not in tokens[:least]
    assert (
        ask(server, FRANCE, min_tokens=50, guided_choice=["yes"], thinking_token_budget=0)[0]["finish_reason"] == "stop"
    )


@pytest.mark.parametrize("word", ["Paris", "capital of France"])
def test_a_bad_word_loses_only_its_last_token(server, word):
    free, banned = ask(server, FRANCE)[0], TOKENIZER.encode(f" {word}")
    at = next(at for at in range(60) if free["token_ids"][at : at + len(banned)] == banned) + len(banned) - 1
    tokens = ask(server, FRANCE, bad_words=["unused", word])[0]["token_ids"]
    assert tokens[:at] == free["token_ids"][:at] and tokens[at] != banned[-1]


def test_bad_words_narrow_a_pattern_and_may_leave_no_way_on(server):
    assert [
        ask(server, SUM, guided_choice=["4", "5"], bad_words=[word], reasoning_effort="none")[0]["message"]["content"]
        for word in "45"
    ] == ["5", "4"]
    refused = server.post(
        "/v1/chat/completions",
        json={"messages": SUM, "guided_regex": "5", "bad_words": ["5"], "reasoning_effort": "none"},
    )
    assert (refused.status_code, "bad_words" in refused.text) == (500, True)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_grammar": 'root ::= "<" digit digit ">" # two\r\ndigit ::= [0-9]\r\n'},
        {"grammar": 'root ::= "<" [0-9]{2} ">"'},
        {"structured_outputs": {"grammar": 'start: "<" DIGITS ">"\nDIGITS: /[0-9]{2}/'}},
    ],
)
def test_a_grammar_holds_the_answer_and_leaves_the_thinking_free(server, fields):
    choice, _ = ask(server, SUM, **fields)
    assert choice["message"]["reasoning"] == ask(server, SUM)[0]["message"]["reasoning"]
    text = choice["message"]["content"]
    assert (text[0], text[1:3].isdigit(), text[3:], choice["finish_reason"]) == ("<", True, ">", "stop")


@pytest.mark.parametrize(
    "fields, complaint",
    [
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "answer = yes"}, "neither GBNF"),
        ({"grammar": "start: ("}, "cannot be held"),
        ({"grammar": 'root ::= "a"', "guided_regex": "a"}, "in one way"),
        ({"min_tokens": 9, "max_tokens": 8}, "at most max_tokens"),
        ({"min_tokens": 9000}, "maximum context length"),
        ({"bad_words": [" "]}, "blank"),
        ({"bad_words": [f"{number} {number}" for number in range(1000)]}, "limit is 4,096"),
        ({"truncate_prompt_tokens": 0}, "at least one"),
        ({"prompt_logprobs": 1, "stream": True}, "cannot be streamed"),
        ({"thinking_token_budget": 5, "thinking": {"budget_tokens": 6}}, "disagree"),
    ],
)
def test_a_bad_field_is_refused_by_name(http, script, fields, complaint):
    response = http.post("/v1/chat/completions", json={"messages": SUM} | fields)
    assert (response.status_code, complaint in response.text) == (400, True), response.text


def test_a_prompt_s_logprobs_are_those_that_its_tokens_had_when_they_were_drawn(server):
    prompt = TOKENIZER.encode("The capital of")
    fields = {"prompt": prompt, "max_tokens": 6, "logprobs": 20, "temperature": 3, "top_k": 9, "seed": 1}
    (drawn,) = server.post("/v1/completions", json=fields | {"return_token_ids": True, "ignore_eos": True}).json()[
        "choices"
    ]
    tokens = prompt + drawn["token_ids"]
    (scored,) = server.post("/v1/completions", json={"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 1}).json()[
        "choices"
    ]
    tables = scored["prompt_logprobs"]
    assert (tables[0], len(tables), scored["logprobs"]) == (None, len(tokens), None)
    ranks = []
    for token, table, own, top in zip(
        drawn["token_ids"],
        tables[len(prompt) :],
        drawn["logprobs"]["token_logprobs"],
        drawn["logprobs"]["top_logprobs"],
        strict=True,
    ):
        ranks.append(1 + sum(other > own for other in top.values()))
        assert (table[str(token)]["logprob"], table[str(token)]["rank"]) == (pytest.approx(own, abs=1e-3), ranks[-1])
        assert {each["rank"] for each in table.values()} == {1, ranks[-1]}
    assert max(ranks) > 1


def test_a_chat_s_prompt_and_answer_each_get_their_own_number_of_alternatives(server):
    fields = {"messages": SUM, "max_tokens": 2, "prompt_logprobs": 3, "logprobs": True, "top_logprobs": 1}
    reply = server.post("/v1/chat/completions", json=fields).json()
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    assert {len(table) for table in reply["prompt_logprobs"][1:]} <= {3, 4}
    assert [len(each["top_logprobs"]) for each in reply["choices"][0]["logprobs"]["content"]] == [1, 1]


def test_a_prompt_is_truncated_from_either_side_even_from_past_the_context(client, script):
    def kept(prompt, **fields):
        client.completions.create(model="toy", prompt=prompt, max_tokens=96, extra_body=fields)
        return script.request.prompt

    tokens = TOKENIZER.encode(text := " ".join(map(str, range(3000))))
    assert kept(text, truncate_prompt_tokens=5) == tokens[-5:]
    assert kept(tokens, truncate_prompt_tokens=5, truncation_side="right") == tokens[:5]
    assert kept(text, truncate_prompt_tokens=-1) == tokens[-4000:]
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        kept(text, truncate_prompt_tokens=5000)
    script.text, long = "Hm.</think>Yes.", [{"role": "user", "content": text}]
    reply = client.chat.completions.create(model="toy", messages=long, extra_body={"truncate_prompt_tokens": 50})
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (50, "Yes.")


def test_a_forced_end_of_the_thinking_is_never_part_of_a_call(http, script):
    begun, rest = "<tool_call>\n<function=f>\n<parameter=a>\nx", "\n</parameter>\n</function>\n</tool_call>"
    script.text, tools = f"{begun}\n</think>{rest}", [{"type": "function", "function": {"name": "f"}}]
    fields = {"messages": SUM, "tools": tools, "thinking_token_budget": len(TOKENIZER.encode(begun)) + 2}
    message = http.post("/v1/chat/completions", json=fields).json()["choices"][0]["message"]
    assert (message["reasoning"], "tool_calls" in message) == (begun, False)
