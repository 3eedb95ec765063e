import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashover.server.output import Output, ToolCall
from flashover.server.reply import ReplyParser

PLACE = {"type": "object", "properties": {"city": {"type": "string"}}}
SCHEMAS = {
    "f": {
        "type": "object",
        "$defs": {"Place": PLACE, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "integer"}]}},
        "required": ["needed"],
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "needed": {"type": "integer"},
            "nullable": {"type": ["integer", "null"]},
            "ratio": {"type": "number"},
            "flag": {"type": "boolean"},
            "items": {"type": "array"},
            "level": {"enum": [1, 2]},
            "code": {"enum": ["1", "2"]},
            "any_of": {"anyOf": [PLACE, {"type": "null"}]},
            "one_of": {"oneOf": [{"type": "string"}, PLACE]},
            "ref": {"$ref": "#/$defs/Place"},
            "loop": {"$ref": "#/$defs/Loop"},
        },
    }
}


def call(**arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def parse_pieces(pieces, thinking=True, finish="stop", schemas=SCHEMAS, **more):
    parser, output = ReplyParser(schemas, thinking, **more), Output()
    for piece in pieces:
        parser.feed(piece, output)
    parser.feed("", output, finish)
    return output.reasoning, output.text, [made.arguments for made in output.tool_calls]


def parse(text, **more):
    whole = parse_pieces([text], **more)
    assert parse_pieces(text, **more) == whole
    return whole


@pytest.mark.parametrize(
    "text, expected",
    [
        ("Hm.\n</think>\n\nYes.\n", ("Hm.", "Yes.\n", [])),
        ("\n</think>\n\n    indented", ("", "    indented", [])),
        ("Still 1 < 2 </thin", ("Still 1 < 2 </thin", "", [])),
        ("Hm.</think>Write </think> or <think>.", ("Hm.", "Write </think> or <think>.", [])),
        (f"Hm.\n</think>\n\nOn it.\n\n{call(count=1)}\n{call()}\n", ("Hm.", "On it.", [{"count": 1}, {}])),
        (f"Hm.\n{call(count=1)}", ("Hm.", "", [{"count": 1}])),
        (f"Maybe {call(count=1)}? No.\n</think>\n\nHello.", (f"Maybe {call(count=1)}? No.", "Hello.", [])),
        (f"Hm.\n{call(text='a </think> b')}", ("Hm.", "", [{"text": "a </think> b"}])),
        ("Use <tool_call><function=f> so.</think>Hello.", ("Use <tool_call><function=f> so.", "Hello.", [])),
        (f"</think>The tag <tool_call> opens: {call()}", ("", "The tag <tool_call> opens:", [{}])),
        (
            "</think><tool_call><function=f><parameter=count>3</parameter></function></tool_call>",
            ("", "", [{"count": 3}]),
        ),
    ],
)
def test_a_reply_is_split(text, expected):
    assert parse(text) == expected


def test_the_model_may_open_its_own_thinking():
    assert parse("<think>\nHm.\n</think>\n\nYes.", thinking=False) == ("Hm.", "Yes.", [])
    assert parse("<thing> Yes.", thinking=False) == ("", "<thing> Yes.", [])


def test_a_call_is_text_when_no_tools_were_offered():
    assert parse(call(), thinking=False, schemas={}) == ("", call(), [])


def test_only_the_first_call_is_kept_when_parallel_calls_are_off():
    assert parse(call(count=1) + call(count=2), thinking=False, parallel_calls=False)[2] == [{"count": 1}]


def test_a_cut_call_is_never_passed_off_as_complete():
    whole = call(text="abc", count=12)
    for cut in range(len(whole)):
        assert parse(whole[:cut], thinking=False, finish="length") == ("", whole[:cut], [])
    assert parse(whole, finish="length") == (whole, "", [])


@pytest.mark.parametrize(
    "value",
    [
        "0042",
        "true",
        "",
        "None",
        "  leading spaces\nand a final blank line\n",
        "a </tool_call> b </think> c </parameter> d",
        "a</parameter>\n</function>\n</tool_call>\nb",
        "a\n</parameter>\nb",
    ],
)
def test_a_string_stays_whole(value):
    assert parse(call(text=value, count=1), thinking=False) == ("", "", [{"text": value, "count": 1}])


@pytest.mark.parametrize(
    "key, text, expected",
    [
        *[(key, '{"city": "Oslo"}', {key: {"city": "Oslo"}}) for key in ("any_of", "one_of", "ref")],
        ("one_of", "12", {"one_of": "12"}),
        ("count", " 7 ", {"count": 7}),
        ("count", "007", {"count": 7}),
        ("count", "7.0", {"count": 7}),
        ("count", "true", {"count": "true"}),
        ("count", "next week", {"count": "next week"}),
        ("count", "", {}),
        ("count", "None", {}),
        ("needed", "None", {"needed": "None"}),
        ("nullable", "None", {"nullable": None}),
        ("ratio", "1e-3", {"ratio": 0.001}),
        ("ratio", "NaN", {"ratio": "NaN"}),
        ("ratio", "1e999", {"ratio": "1e999"}),
        ("flag", "True", {"flag": True}),
        ("items", '[1, "a"]', {"items": [1, "a"]}),
        ("level", "2", {"level": 2}),
        ("code", "2", {"code": "2"}),
        ("loop", "2", {"loop": 2}),
        ("undeclared", "[2]", {"undeclared": [2]}),
        ("undeclared", "two", {"undeclared": "two"}),
    ],
)
def test_an_argument_is_typed_by_its_schema(key, text, expected):
    assert repr(parse(call(**{key: text}), thinking=False)[2]) == repr([expected])


def test_text_and_calls_are_passed_on_without_waiting_for_the_end():
    parser, output = ReplyParser(SCHEMAS, thinking=True), Output()
    parser.feed("Hm, a <tool_call> tag", output)
    assert output.reasoning == "Hm, a <tool_call> tag"
    parser.feed(f"</think>Now {call(count=1)}", output)
    assert (output.text, output.tool_calls) == ("Now", [ToolCall("f", {"count": 1})])


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=text>"),
    *("</parameter>", "\n", " ", "<", "a", call(count=1), call(text="x")[:-30], call(text="x")[-38:]),
]


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.booleans(), st.sampled_from(["stop", "length"]), st.data())
def test_the_result_does_not_depend_on_the_cuts(fragments, thinking, finish, data):
    text = "".join(fragments)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert parse_pieces(pieces, thinking, finish) == parse(text, thinking=thinking, finish=finish)
