"""Other servers' fields are obeyed or refused, on every protocol."""

import pytest

from tests.server.matching import admits

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {"/v1/chat/completions": {"messages": HELLO}, "/v1/responses": {"input": HELLO}}
BODIES["/v1/messages"] = {"messages": HELLO, "max_tokens": 7}
SCHEMA = {"const": "shibboleth"}


@pytest.fixture(params=BODIES)
def post(request, http, script):
    return lambda **fields: http.post(request.param, json=BODIES[request.param] | fields)


@pytest.mark.parametrize("on", [True, False])
def test_ways_to_turn_thinking_on_and_off(post, script, on):
    effort = "low" if on else "none"
    for fields in [
        {"enable_thinking": on},
        {"think": on},
        {"thinking": {"type": "enabled" if on else "disabled"}},
        {"reasoning": {"effort": effort}},
        {"reasoning_effort": effort},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": on}}},
    ]:
        post(**fields).raise_for_status()
        assert script.prompt.endswith("<think>\n" if on else "</think>\n\n"), fields


def test_ways_to_limit_the_length(post, script):
    names = "n_predict", "max_new_tokens", "max_tokens", "max_output_tokens", "max_completion_tokens"
    for fields in [*({name: 7} for name in names), {"options": {"num_predict": 7}}, {"max_tokens": 7, "n_predict": -1}]:
        post(**fields).raise_for_status()
        assert script.request.max_tokens == 7, fields


def test_ways_to_give_a_schema(post, script):
    script.finish = "length"
    for fields in [
        {"json_schema": SCHEMA},
        {"format": SCHEMA},
        {"guided_json": SCHEMA},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"regex": '"shibboleth"'},
    ]:
        post(**fields, enable_thinking=False).raise_for_status()
        assert [admits(script.request, text) for text in ('"shibboleth"', '"sibboleth"')] == [True, False], fields


def test_other_names_for_sampling(post, script):
    script.text = "One. Two."
    for stop in "stop", "stop_sequences":
        response = post(**{stop: ["One"]}, enable_thinking=False, repeat_penalty=1.5, random_seed=3, do_sample=False)
        sampling = script.request.sampling
        assert (sampling.repetition_penalty, sampling.seed, sampling.temperature) == (1.5, 3, 0)
        assert (response.status_code, "Two" in response.text) == (200, False)


def test_a_seed_of_minus_one_is_no_seed(post, script):
    assert len({post(seed=-1).raise_for_status() and script.request.sampling.seed for _ in range(2)}) == 2


def test_what_cannot_be_obeyed_is_named_unless_it_changes_nothing(post):
    for name, harmless, other in [
        ("structural_tag", "", "{}"),
        ("typical_p", 1.0, 0.5),
        ("mirostat", 0, 2),
        ("dry_multiplier", 0.0, 0.8),
        ("min_length", 0, 5),
    ]:
        assert post(**{name: harmless}).status_code == 200
        assert name in post(**{name: other}).json()["error"]["message"]


def test_each_spelling_of_a_budget_and_of_a_least_length_is_obeyed(post, script):
    for fields in {"thinking_budget": 100}, {"reasoning_budget": 100}, {"reasoning": {"max_tokens": 100}}:
        post(**fields, min_new_tokens=1).raise_for_status()
        assert (script.request.steering.budget.free, script.request.steering.least) == (98, 1)
    post(thinking_budget=-1, grammar="", min_tokens=0).raise_for_status()
    assert (script.request.steering, script.request.grammar) == (None, None)


def test_spellings_that_disagree_are_refused(post):
    for fields in [
        {"max_tokens": 7, "n_predict": 8},
        {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}},
    ]:
        assert "disagree" in post(**fields).json()["error"]["message"]
