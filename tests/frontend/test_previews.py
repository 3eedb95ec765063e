"""A call's arguments, sent while they are written. What is sent must be the start of what the whole call says."""

import json
import random
import time

import pytest

from flashover.frontend.output import Output, ToolCall, spell_json
from flashover.frontend.reply.parser import ReplyParser
from flashover.server.protocols.base import in_order
from flashover.spec.errors import EngineError
from tests.frontend import test_slips
from tests.frontend.test_reply import SCHEMAS, call

PAGE = '<html>\n  <p class="a">1 < 2 é\\</p>\n\n</html>\n' * 20


def stream(text, finish="stop", size=3, schemas=SCHEMAS, **more):
    """Return the text, each call's JSON, and how much of the last call's had been sent before the reply ended."""
    parser, said, calls, early = ReplyParser(schemas, **{"thinking": False} | more), "", [], ""
    for start in [*range(0, len(text), size), None]:
        output = Output()
        if start is None:
            early = calls[-1] if calls else ""
            parser.feed("", output, finish)
        else:
            parser.feed(text[start : start + size], output)
            parser.preview(output)
        for part in in_order(output):
            if isinstance(part, str):
                said += part
            else:
                calls += [""] * part.first
                calls[-1] += part.json
    return said, calls, early


@pytest.mark.parametrize("exact", [frozenset(), frozenset("f")])
@pytest.mark.parametrize("key", ["text", "one_of"])
def test_a_long_string_is_sent_as_it_grows(key, exact):
    arguments = {"count": 7, "items": [1, "a"], key: PAGE}
    reply = f"Writing.\n{call(**arguments | {'items': json.dumps([1, 'a'])})}"
    assert stream(reply, exact=exact)[:2] == ("Writing.", [spell_json(arguments)])
    for cut in range(len(reply) // 2, len(reply) - 40, 37):
        _, (sent,), early = stream(reply[:cut], "length", exact=exact)
        written = reply[reply.index("<html>") : cut]
        assert written.startswith(json.loads(sent + '"}')[key])
        assert len(written) - len(json.loads(early + '"}')[key]) < 20
        with pytest.raises(ValueError):
            json.loads(sent)


TRICKY = [
    *("", " ", "None", "true", "12345678", '{"city": "Oslo"}', "  indented\n\n", "ends in a return\r", "a <"),
    *("a\n</parameter>\nb", "a</parameter>", "</parameter>", "a\n</function>", "<parameter=text>\na\n</parameter>"),
    *("long enough\n<ratio>\n1\n</ratio>", 'long enough\n<param name="ratio">1</param>', "some text\n</invoke>"),
    *("some text</text>", "some text\n<parameter=ratio>\n1", "some text\n</param>\n</invoke>\nmore", call(count=1)),
]


@pytest.mark.parametrize("value", TRICKY)
def test_a_stream_gives_the_calls_that_the_whole_reply_does(value):
    for key in "text", "one_of", "nullable", "undeclared":
        for reply in call(**{key: value, "count": 1}), call(count=1, **{key: value}):
            for text in reply, reply.replace(f"{value}\n</parameter>", value), f"{reply}\n{reply}\nDone.":
                check(text, SCHEMAS)


def check(text, schemas):
    ReplyParser(schemas, thinking=False).feed(text, whole := Output(), "stop")
    try:
        said, calls, _ = stream(text, size=1, schemas=schemas)
    except EngineError:
        assert "<function=" in whole.text, "only a call that is none may end in an error"
    else:
        assert (said, calls) == (whole.text, [spell_json(each.arguments) for each in whole.tool_calls])


@pytest.mark.slow
def test_so_it_does_with_every_slip_of_the_markup():
    rng = random.Random(0)
    for _ in range(8):
        lines = test_slips.lines_of([test_slips.draw_call(rng), test_slips.draw_call(rng)])
        for _, texts in test_slips.slips(lines):
            for text in texts:
                check(text, test_slips.TOOLS)


@pytest.mark.parametrize(
    "text, more",
    [
        (f"```\n{call(text=PAGE)}\n```", {}),
        (f"{call(text=PAGE)}\n</think>\n\nNo.", {"thinking": True}),
        (call(text=PAGE).replace("=f>", "=other>")[:-30], {}),
    ],
)
def test_a_call_that_may_be_only_quoted_is_not_begun(text, more):
    assert stream(text, **more)[1] == []


def test_a_second_call_is_not_begun_where_only_one_is_allowed():
    assert stream(f"{call(count=1)}\n{call(text=PAGE)}", parallel_calls=False)[1] == ['{"count": 1}']


@pytest.mark.parametrize(
    "text", [call(text=PAGE)[:200], call(text="a").replace("</f", "<parameter=text>\nb\n</parameter>\n</f")]
)
def test_a_call_that_was_begun_and_proves_to_be_none_is_an_error(text):
    with pytest.raises(EngineError, match="incomplete"):
        stream(text)


def test_a_call_that_differs_from_its_preview_is_never_finished():
    with pytest.raises(EngineError, match="already sent"):
        list(in_order(Output(tool_calls=[ToolCall("f", {"text": 1}, previewed='{"text": "1')])))


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["a ", " ", "</div>", "</invoke>", "<"])
def test_the_cost_is_linear_in_the_value(unit):
    def seconds(length):
        began = time.process_time()
        stream(call(text="a" + unit * (length // len(unit))), size=16)
        return time.process_time() - began

    assert seconds(80_000) < 3 * 8 * seconds(10_000)
