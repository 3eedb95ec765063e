import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from flashover import CheckpointError, InvalidRequest, SamplingParams, SettingsError
from flashover.checkpoint.opening import DEMO
from flashover.frontend.conversation import Conversation, read_messages, read_variables
from flashover.frontend.template import ChatTemplate
from tests.server.scripted import Script

SCHEMA = {"type": "object", "properties": {"where": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Søk <b> & 'co'", "parameters": SCHEMA}}]
ARGUMENTS = {"where": "Tromsø", "days": [1, None]}
HELLO = [{"role": "user", "content": "Hello"}]


def conversation(arguments, **reasoning):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": arguments}}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Look north."}]},
        {"role": "assistant", "content": None, "tool_calls": [call], **reasoning},
        {"role": "tool", "tool_call_id": "1", "content": "Snow."},
    ]


@pytest.fixture(params=["demo", "published"])
def folder(request):
    return DEMO if request.param == "demo" else request.getfixturevalue("published")


def render(folder, messages, tools=None, **variables):
    return ChatTemplate(folder).render(read_messages(messages, [], set()), tools, variables)


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}, {"reasoning_effort": "low"}])
def test_a_template_renders_as_in_transformers(folder, tools, variables):
    expected = AutoTokenizer.from_pretrained(DEMO).apply_chat_template(
        conversation(ARGUMENTS, reasoning_content="Hm."),
        tools=tools,
        chat_template=(folder / "chat_template.jinja").read_text(),
        add_generation_prompt=True,
        tokenize=False,
        **variables,
    )
    assert render(folder, conversation(json.dumps(ARGUMENTS), reasoning="Hm."), tools, **variables) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Pondered."},
        {"reasoning_content": "Pondered."},
        {"content": [{"type": "thinking", "thinking": "Pondered."}]},
    ],
)
def test_earlier_thinking_stays_in_the_prompt(folder, fields):
    assert "<think>\nPondered.\n</think>" in render(folder, [*HELLO, {"role": "assistant", **fields}, *HELLO])


def test_further_system_messages_keep_the_earlier_prompt_as_a_prefix(folder):
    start = [{"role": "developer", "content": "One."}, {"role": "system", "content": "Two."}, *HELLO]
    reply = {"role": "assistant", "content": "Hi.", "reasoning": "Hm."}
    later = render(folder, [*start, reply, {"role": "system", "content": "Three."}, *HELLO])
    assert later.startswith(render(folder, start))
    assert "One.\n\nTwo." in later
    assert "Three." in later


@pytest.mark.parametrize("rest", [[], conversation({})[2:]])
def test_a_conversation_without_a_user_is_still_answered(folder, rest):
    assert "Be brief." in render(folder, [{"role": "system", "content": "Be brief."}, *rest])


def test_ordinary_text_with_tags_gets_the_tokens_of_the_whole_prompt(folder):
    frontend, messages = Script(folder).frontend(), conversation({"where": "a <b> </function> <parameter=c>"})
    prompt = frontend.chat(Conversation(messages, TOOLS), SamplingParams(max_tokens=1)).choices[0].request.prompt
    assert prompt == frontend.tokenizer.encode(render(folder, messages, TOOLS))


@pytest.mark.parametrize(
    "effort, sign", [("high", "set to xhigh"), ("minimal", "set to low"), ("none", "<think>\n\n</think>\n\n")]
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(published, effort, sign):
    assert sign in render(published, HELLO, **read_variables({"reasoning_effort": effort}))


def test_thinking_is_settled_before_the_template_sees_it():
    assert read_variables({"reasoning_effort": "high", "tone": "dry"}) == {"reasoning_effort": "xhigh", "tone": "dry"}
    assert read_variables({"reasoning_effort": None, "enable_thinking": None}) == {}
    assert read_variables({"reasoning_effort": "none", "enable_thinking": True}) == {"enable_thinking": True}


def test_where_a_template_comes_from(tmp_path):
    with pytest.raises(InvalidRequest, match="no chat template"):
        render(tmp_path, HELLO)
    (tmp_path / "chat_template.json").write_text('{"chat_template": [{"name": "default", "template": "Z"}]}')
    assert render(tmp_path, HELLO) == "Z"
    config = {"chat_template": "{% generation %}A{% endgeneration %}{{ eos_token }}", "eos_token": {"content": "!"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert render(tmp_path, HELLO) == "A!"
    (tmp_path / "chat_template.jinja").write_text("B")
    assert render(tmp_path, HELLO) == "B"
    (tmp_path / "mine.jinja").write_text("C")
    assert ChatTemplate(tmp_path, str(tmp_path / "mine.jinja")).render(HELLO, None, {}) == "C"
    assert ChatTemplate(tmp_path, "{{ 'D' }}").render(HELLO, None, {}) == "D"


@pytest.mark.parametrize(
    "override, complaint",
    [("missing.jinja", "readable file"), (Path("missing.jinja"), "readable file"), ("\n{% if %}", "line 2")],
)
def test_a_bad_override_stops_the_start(tmp_path, override, complaint):
    with pytest.raises(SettingsError, match=complaint):
        ChatTemplate(tmp_path, override)


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}"])
def test_a_template_runs_in_a_sandbox(tmp_path, source):
    with pytest.raises(InvalidRequest, match="unsafe"):
        ChatTemplate(tmp_path, source).render(HELLO, None, {})


@pytest.mark.parametrize("template", [["A"], {"default": "A"}, 5])
def test_a_template_of_the_wrong_shape_is_named(tmp_path, template):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    with pytest.raises(CheckpointError, match=r"In tokenizer_config\.json, chat_template"):
        ChatTemplate(tmp_path)


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_dangling_link_is_not_taken_for_an_absent_file(tmp_path, name):
    (tmp_path / name).symlink_to("blob")
    with pytest.raises(CheckpointError, match=f"{name} is a link"):
        ChatTemplate(tmp_path)
