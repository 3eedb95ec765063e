import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers import AutoModelForCausalLM

from tools.demo import DEMO

CALL = {"type": "function", "function": {"name": "get_weather", "arguments": {"city": "Oslo", "days": [1, 2]}}}


def test_the_checkpoint_is_at_most_10_mb():
    assert sum(path.stat().st_size for path in DEMO.iterdir()) <= 10_000_000


def test_transformers_finds_every_tensor_and_no_other():
    _, report = AutoModelForCausalLM.from_pretrained(DEMO, output_loading_info=True)
    assert not any(report.values())


def test_the_end_of_a_turn_stops_generation_but_is_no_ple_boundary(model, tokenizer):
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["<|im_end|>", "<|endoftext|>"]
    assert tokenizer.convert_ids_to_tokens(model.config.eos_token_id) == "<|endoftext|>"


@given(st.text())
def test_any_text_survives_the_tokenizer(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_template_writes_thoughts_calls_and_results(tokenizer):
    function = {"name": "get_weather", "description": "Looks outside.", "parameters": {"properties": {"city": {}}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Weather"}, {"type": "text", "text": "?"}]},
        {"role": "assistant", "content": None, "reasoning_content": "Ask twice.", "tool_calls": [CALL, CALL]},
        {"role": "tool", "content": "cold"},
        {"role": "tool", "content": "wet"},
    ]
    tools = [{"type": "function", "function": function}, {"type": "function", "function": {"name": "wait"}}]
    call = (
        "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call>"
    )
    assert tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=True) == (
        "<|im_start|>system\n<tools>\nget_weather(city): Looks outside.\nwait()\n</tools>\nBe brief.<|im_end|>\n"
        "<|im_start|>user\nWeather?<|im_end|>\n"
        f"<|im_start|>assistant\n<think>\nAsk twice.\n</think>\n\n{call}\n{call}<|im_end|>\n"
        "<|im_start|>user\n<tool_response>\ncold\n</tool_response>\n<tool_response>\nwet\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n<think>\n"
    )


def test_the_template_closes_the_thought_when_thinking_is_off(tokenizer):
    messages = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    "message, complaint",
    [
        ({"role": "narrator", "content": "Once"}, "narrator"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "only text and pictures"),
    ],
)
def test_the_template_refuses_what_it_cannot_write(tokenizer, message, complaint):
    with pytest.raises(TemplateError, match=complaint):
        tokenizer.apply_chat_template([message], tokenize=False)
