"""Calls whose markup is slightly wrong are read as the model meant them."""

import json
import random
import re
from collections import Counter

import pytest

from flashover.frontend.output import Output, ToolCall
from flashover.frontend.reply.parser import ReplyParser


def tool(required, **types):
    return {"properties": {key: {"type": name} for key, name in types.items()}, "required": required.split()}


TOOLS = {
    "run": tool("cmd", cmd="string", timeout="integer"),
    "write": tool("path content", path="string", content="string"),
    "edit": tool("path old new", path="string", old="string", new="string", everywhere="boolean"),
    "search": tool("query", query="string", folder="string", kinds="array", most="integer"),
    "now": tool(""),
}
VALUES = {
    "string": [
        "ls -l",
        "a.txt",
        "1770",
        "x < y",
        "<b>bold</b>",
        "def f():\n    pass\n",
        "one\n\ntwo",
        "a </function> b",
    ],
    "integer": [0, 30],
    "boolean": [True, False],
    "array": [["red", "blue"], []],
}


def read(pieces, finish="stop"):
    parser, output = ReplyParser(TOOLS, thinking=False), Output()
    for piece in pieces:
        parser.feed(piece, output)
    parser.feed("", output, finish)
    return output.text, output.tool_calls


def lines_of(calls):
    lines = []
    for call in calls:
        lines += ["<tool_call>", f"<function={call.name}>"]
        for key, value in call.arguments.items():
            lines += [f"<parameter={key}>", str(value), "</parameter>"]
        lines += ["</function>", "</tool_call>"]
    return lines


def spell(*calls):
    return "\n".join(lines_of(calls))


def draw_call(rng):
    name, schema = rng.choice(list(TOOLS.items()))
    keys = [key for key in schema["properties"] if key in schema["required"] or rng.random() < 0.5]
    return ToolCall(name, {key: rng.choice(VALUES[schema["properties"][key]["type"]]) for key in keys})


def slips(lines):
    """Yield every way to drop, double or re-space one tag."""
    for index, tag in enumerate(lines):
        if not re.fullmatch(r"</?(tool_call|function|parameter)(=\w+)?>", tag):
            continue
        before, after = "".join(line + "\n" for line in lines[:index]), "".join("\n" + it for it in lines[index + 1 :])
        yield "drop", [before + after[1:], before + after]
        yield "double", [before + tag + joint + tag + after for joint in ("\n", "")]
        inside = [tag.replace("=", " = ").replace(">", " >"), tag.replace("<", "< "), f"  {tag}", f"{tag} "]
        joined = [before[:-1] + joint + tag + after for joint in ("", " ")]
        joined += [before + tag + joint + after[1:] for joint in ("", " ")]
        yield "re-space", [before + spaced + after for spaced in inside] + joined


def cut_up(text, rng):
    cuts = sorted(rng.sample(range(len(text)), len(text) // 4))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def loosely(call):
    """A slip at the edge of a value can leave it unclear whether a line break there is part of the value."""
    return call.name, {key: str(value).strip("\n") for key, value in call.arguments.items()}


def spells_a_string(call, meant):
    """Without its opening tag, an optional string is to the letter the end of the string before it."""
    texts = [text.partition("\n</parameter>\n")[0] for text in call.texts.values()]
    lost = meant.arguments.keys() - call.arguments.keys()
    kept = [str(value) for key, value in meant.arguments.items() if key not in lost]
    return lost == {"folder"} and texts == kept


@pytest.mark.slow
def test_single_slips_give_the_calls_as_meant_and_never_move_a_value():
    rng, tried, right = random.Random(0), Counter(), Counter()
    for _ in range(150):
        meant, prose = [draw_call(rng) for _ in range(rng.randint(1, 3))], rng.choice(["", "On it.\n\n"])
        for kind, variants in slips(lines_of(meant)):
            reply = prose + rng.choice(variants)
            text, calls = read([reply])
            assert read(cut_up(reply, rng)) == (text, calls), reply
            tried[kind] += 1
            right[kind] += (text.strip(), calls) == (prose.strip(), meant)

            remaining = iter(meant)
            for call in calls:
                assert any(loosely(call) == loosely(own) or spells_a_string(call, own) for own in remaining), reply
            assert len(calls) == len(meant) or "<tool_call>" in text, reply
    print(f"{right.total()} of {tried.total()} slips were read as meant")
    assert right.total() >= 0.95 * tried.total(), (right, tried)


@pytest.mark.slow
def test_a_reply_that_was_cut_is_never_repaired():
    rng = random.Random(1)
    for _ in range(40):
        for _, variants in slips(lines_of([draw_call(rng), draw_call(rng)])):
            reply = rng.choice(variants)
            reply = reply[: rng.randint(len(reply) // 2, len(reply))]
            text, calls = read([reply], "length")
            assert read(cut_up(reply, rng), "length") == (text, calls)
            assert all(spell(ToolCall(call.name, call.texts)) in reply for call in calls), reply
            assert calls or text == reply


LS = ToolCall("run", {"cmd": "ls", "timeout": 5})
WRITES = [ToolCall("write", {"path": "a", "content": "A"}), ToolCall("write", {"path": "b", "content": "B"})]


@pytest.mark.parametrize(
    "right, wrong",
    [
        ("\n</parameter>", "</parameter>"),
        ("\n</parameter>", ""),
        ("\n</parameter>\n</function>", ""),
        ("\n</function>\n</tool_call>", ""),
        ("</function>", "</parameter>"),
        ("</function>\n</tool_call>", "</tool_call>\n</function>"),
        ("</tool_call>\n<tool_call>\n", ""),
        ("<tool_call>\n", ""),
        ("<function=", "<parameter="),
        ("<parameter=path>", '<parameter name="path">'),
        ("<parameter=path>", "<parameter='path'>"),
        ("<parameter=path>", "<parameter=path"),
        ("a\n</parameter>", "a\n</path>"),
        ("A\n</parameter>\n</function>\n</tool_call>", "A"),
        ("\n", "\r\n"),
        ("\n", ""),
        ("\n", " "),
    ],
)
def test_a_habit_is_read_as_meant(right, wrong):
    meant = [LS, *WRITES] if "A" not in right else WRITES
    reply = spell(*meant).replace(right, wrong)
    assert read([reply]) == read(reply) == ("", meant)


OPENERS = ['<parameter name="{}">', "<parameter={}>", "<parameter {}>", "<parameter:{}>", "<param={}>", "<{}>"]
CLOSERS = ["</invoke>", "</run>", "<function>", "</param>", "<parameter>", "</arg>\n</function_call>", "</cmd>"]


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("joint", ["\n", " ", "", "\n</parameter>\n", "\n</param>\n"])
def test_a_misspelt_opening_tag_starts_its_argument(opener, joint):
    for meant in LS, WRITES[0], ToolCall("search", {"query": "q", "folder": "src"}):
        (first, one), (second, other) = meant.arguments.items()
        closer = f"</{second}>" if opener == "<{}>" else "</parameter>"
        for edge in "\n", "":
            body = f"<parameter={first}>\n{one}{joint}{opener.format(second)}{edge}{other}{edge}{closer}"
            reply = f"<tool_call>\n<function={meant.name}>\n{body}\n</function>\n</tool_call>"
            assert read([reply]) == read(reply) == ("", [meant]), reply
            assert read([reply], "length")[1] == [] or reply == spell(meant), reply


@pytest.mark.parametrize("opener", OPENERS)
def test_every_opening_tag_may_be_misspelt(opener):
    reply = re.sub(r"<parameter=(\w+)>", lambda tag: opener.format(tag[1]), spell(LS, *WRITES))
    assert read([reply]) == read(reply) == ("", [LS, *WRITES])


@pytest.mark.parametrize("closer", CLOSERS)
@pytest.mark.parametrize("replaced", ["</parameter>", "</parameter>\n</function>", "</function>"])
def test_a_misspelt_closing_tag_is_no_part_of_a_value(closer, replaced):
    short = ToolCall("run", {"cmd": "ls"})
    for meant, after in ([short], ""), ([short], "Done."), ([short, *WRITES], ""), ([LS], ""):
        reply = f"{spell(*meant).replace(replaced, closer, 1)}\n{after}"
        assert read([reply]) == read(reply) == (after, meant), reply


@pytest.mark.parametrize("value", ["a\n</div>", "<param>a</param>", "<c>\n<timeout>5</timeout>\n</c>", "a <timeout> 5"])
def test_markup_stays_in_a_value_that_has_lost_its_closing_tag(value):
    meant = ToolCall("run", {"cmd": value})
    reply = spell(meant).replace("\n</parameter>", "")
    assert read([reply]) == read(reply) == ("", [meant])


def test_calls_in_json_are_read():
    blocks = (json.dumps({"name": call.name, "arguments": call.arguments}) for call in (*WRITES, LS))
    reply = "\n".join(f"<tool_call>\n{block}\n</tool_call>" for block in blocks)
    assert read([reply]) == read(reply) == ("", [*WRITES, LS])


@pytest.mark.parametrize(
    "reply",
    [
        "The tag <function=run> names a tool.",
        "As in <function=run><parameter=cmd>ls</parameter></function>, which I did not run.",
        "<function=other>\n</function>",
        "<tool_call>\n<function=run>\n<parameter=cmd>\nrm -r /tm",
        "<tool_call>\n<function=write>\n<parameter=path>\na\n</parameter>",
        spell(WRITES[0]).replace("=content>", "=path>"),
        spell(WRITES[0]).replace("</function>", "<why>to keep it</why>\n</function>"),
        spell(WRITES[0]).replace("<parameter=path>\n", "").replace("<parameter=content>\n", ""),
    ],
)
def test_what_is_unclear_stays_text(reply):
    assert read([reply]) == read(reply) == (reply, [])


def test_the_client_hears_of_a_tool_or_a_parameter_that_does_not_exist():
    meant = [ToolCall("run", {"cmd": "ls", "why": "to look"}), ToolCall("walk", {"to": "town"}), LS]
    assert read([spell(*meant)]) == ("", meant)
