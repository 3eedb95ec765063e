"""Grammars, from a request's fields through the scheduler's matcher to the parsed reply."""

import json
import random
import time

import jsonschema_rs
import numpy as np
import pytest

from flashover import EngineError, InvalidRequest, Output, SamplingParams
from flashover.scheduler.grammar import Matcher
from flashover.server import limits
from flashover.server.conversation import Conversation
from flashover.wire.requests import Grammar, Update
from tests.server.scripted import CALLS, CENSUS, END, TOKENIZER, Script

VOCABULARY = CENSUS.config.vocabulary + 10  # as real models pad theirs, and not to a whole word
PLACE = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"], "additionalProperties": False}
TRIP = {
    "type": "object",
    "$defs": {"Place": PLACE},
    "properties": {
        "unit": {"enum": ["C", 'F "\\']},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
        "code": {"type": "string", "pattern": "^[0-9]{2}/[a-c]$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "from": {"$ref": "#/$defs/Place"},
        "to": {"type": "array", "items": {"$ref": "#/properties/from"}, "maxItems": 2},
    },
    "required": ["unit", "days", "from"],
    "additionalProperties": False,
}
FORECAST = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}


def tool(name, schema, **more):
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


TOOLS = [tool("trip", TRIP), tool("forecast", FORECAST)]


def choice_for(tools=None, tool_choice=None, thinking=True, **params):
    messages = [{"role": "user", "content": "Go."}]
    conversation = Conversation(messages, tools, tool_choice, variables={"enable_thinking": thinking})
    return Script().frontend().chat(conversation, SamplingParams(**params)).choices[0]


def matcher_for(choice):
    return Matcher(choice.request.grammar, VOCABULARY, choice.request.stop_tokens)


def allowed(matcher, drafts=()):
    words = np.frombuffer(matcher.masks(list(drafts)), "<u4").reshape(1 + len(drafts), -(-VOCABULARY // 32))
    return [np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist() for row in words]


def admits(choice, text):
    tokens = [*TOKENIZER.encode(text), END]
    return all(token in mask for token, mask in zip(tokens, allowed(matcher_for(choice), tokens[:-1]), strict=True))


def spelled(text):
    return [token for letter in text for token in TOKENIZER.encode(letter)]


def wander(choice, seed, start=()):
    """Draw every token at random from those allowed, as the worst of models would."""
    matcher, rng, tokens = matcher_for(choice), random.Random(seed), list(start)
    assert matcher.accept(tokens)
    while END not in tokens[-1:]:
        (options,) = allowed(matcher)
        tokens.append(END if END in options and rng.random() < 0.6 else rng.choice(options))
        assert matcher.accept(tokens[-1:])
    choice.advance(Update(0, tokens, finish="stop"), output := Output())
    return output


# The tags that the thinking only spells must not end it, for the parser any more than for the grammar.
THOUGHT = [*spelled("Not </think> or <tool_call><function=trip>"), *TOKENIZER.encode("\n</think>")]


@pytest.mark.parametrize("thinking", [False, True])
def test_any_path_through_a_schema_s_grammar_fits_the_schema(thinking):
    for seed in range(20):
        output = wander(choice_for(thinking=thinking, json_schema=TRIP, ignore_eos=True), seed, THOUGHT * thinking)
        jsonschema_rs.validate(TRIP, json.loads(output.text))
        assert output.reasoning == "Not </think> or <tool_call><function=trip>" * thinking


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "trip"}}])
def test_any_path_through_a_forced_call_is_a_valid_call(thinking, tool_choice):
    counts, tools = set(), TOOLS[:1] if tool_choice == "required" else TOOLS
    for seed in range(20):
        output = wander(choice_for(tools, tool_choice, thinking), seed, THOUGHT * thinking)
        assert (output.finish_reason, output.text) == ("tool_calls", "")
        for call in output.tool_calls:
            assert call.name == "trip"
            jsonschema_rs.validate(TRIP, call.arguments)
        counts.add(len(output.tool_calls))
    assert (max(counts) > 1) == (tool_choice == "required")


WORDS = {"type": ["string", "null"], "oneOf": [{"const": "None"}, {"const": "1"}]}
NAMED = {"type": "object", "properties": {"word": WORDS}, "required": ["word"]}


@pytest.mark.parametrize("schema", [NAMED, {"$ref": "#/$defs/Named", "$defs": {"Named": NAMED}}])
def test_listed_strings_are_enforced_through_branches_and_stay_strings(schema):
    outputs = [wander(choice_for([tool("say", schema, strict=True)], "required", False), seed) for seed in range(12)]
    assert {call.arguments["word"] for output in outputs for call in output.tool_calls} == {"None", "1"}


def test_a_long_chain_of_references_is_walked_quickly():
    chain = {f"d{at}": {"type": "string", "$ref": f"#/$defs/d{at + 1}"} for at in range(500)} | {"d500": {"const": "a"}}
    schema, began = {"properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": chain}, time.process_time()
    choice = choice_for([tool("say", schema, strict=True)])
    assert time.process_time() - began < 3 and '"\\na\\n</parameter>"' in choice.request.grammar.source


def test_a_grammar_s_failure_is_told_with_its_cause():
    with pytest.raises(EngineError, match=r"^The grammar does not compile\.$"):
        choice_for(regex="a").advance(Update(0, finish="failed", error="The grammar does not compile."), Output())


def allowing(mode, name):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool(name, None)]}}


ANSWER = "Hm.\n</think>\n\n"
STRICT = [tool("forecast", FORECAST, strict=True)]
ODD = [tool("forecast", {"properties": {"city": {"type": "string", "pattern": "^(?!x)"}, "days": {}}})]


@pytest.mark.parametrize(
    "fields, good, bad",
    [
        ({"tools": TOOLS, "tool_choice": "required"}, [CALLS], [ANSWER + "No.", CALLS.replace("\n3\n", "\nthree\n")]),
        ({"tools": ODD, "tool_choice": "required"}, [CALLS], [ANSWER + "No."]),
        ({"tools": STRICT}, [CALLS, ANSWER + "No."], [CALLS.replace("days", "weeks")]),
        ({"tools": TOOLS, "tool_choice": allowing("auto", "trip")}, [ANSWER + "No."], [CALLS]),
        ({"tools": TOOLS, "tool_choice": allowing("required", "forecast")}, [CALLS], [ANSWER + "No."]),
        ({"tools": TOOLS, "json_schema": PLACE}, [CALLS, ANSWER + '{\n  "x": 1\n}'], [ANSWER + '{"x": 3}']),
        ({"json_schema": {"type": "object"}}, [ANSWER + '{"a": [1]}'], [ANSWER + "{" + " " * 99 + "}", "Hm."]),
        ({"regex": r"a/\d+|b"}, [ANSWER + "a/12", ANSWER + "b"], [ANSWER + "a/", ANSWER + "bb"]),
    ],
)
def test_what_a_grammar_admits(fields, good, bad):
    choice = choice_for(**fields)
    assert [admits(choice, text) for text in good + bad] == [True] * len(good) + [False] * len(bad)


def test_the_widest_object_that_is_let_in_can_be_enforced():
    schema = {"type": "object", "properties": {f"p{number}": {"type": "null"} for number in range(limits.SCHEMA_WIDTH)}}
    choice = choice_for(thinking=False, json_schema=schema)
    assert (admits(choice, '{"p3": null, "p999": null}'), admits(choice, '{"p3": null, "p999": 1}')) == (True, False)


def test_ordinary_tools_leave_the_output_free():
    assert choice_for(TOOLS).request.grammar is None


def test_drafts_get_the_masks_that_their_tokens_would_and_change_nothing():
    """The drafts cross the end of the thinking, each call's end, and the end of the grammar."""
    choice, tokens = choice_for(TOOLS, "required"), [*TOKENIZER.encode(CALLS), END]
    plain, speculative, expected = matcher_for(choice), matcher_for(choice), []
    for token in tokens:
        expected += allowed(plain)
        assert plain.accept([token])
    everything = list(range(VOCABULARY))
    for position, token in enumerate(tokens):
        drafts = tokens[position : position + 4]
        assert allowed(speculative, drafts) == [*expected, everything][position : position + 1 + len(drafts)]
        forbidden = min(set(everything) - set(expected[position]))
        assert allowed(speculative, [forbidden, token]) == [expected[position], everything, everything]
        assert speculative.accept([token])


def test_a_matcher_at_its_end_and_after_an_error():
    choice = choice_for(thinking=False, regex="a", stop_token_ids=[7])
    matcher = matcher_for(choice)
    assert matcher.accept(TOKENIZER.encode("a"))
    assert allowed(matcher) == [[7, END]]
    assert not matcher.accept(TOKENIZER.encode("a"))
    assert allowed(matcher) == [list(range(VOCABULARY))]
    for grammar in Grammar("start: nothing", choice.request.grammar.tokenizer), Grammar('start: "a"', "/missing"):
        with pytest.raises(EngineError):
            Matcher(grammar, VOCABULARY, frozenset({END}))


@pytest.mark.parametrize(
    "fields, complaint",
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json_schema": {"enum": [f"{number:0100}" for number in range(11000)]}}, "larger than 1 MiB"),
        ({"regex": "(a"}, "pattern"),
        ({"json_schema": {"enum": {1, 2}}}, "plain JSON"),
        ({"tools": [tool("forecast", ODD[0]["function"]["parameters"], strict=True)]}, "look-around"),
        ({"tool_choice": "required"}, "no tool to call"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused(fields, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        choice_for(**fields)
