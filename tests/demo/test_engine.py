"""The demo through the engine."""

import pytest
import torch
from PIL import Image

from flashover import Engine, SamplingParams, ToolCall
from tests.pictures import filmed, image_part, video_part
from tools.demo.cases import SKILLS, held_out_cases
from tools.demo.measure import accepted_a_round, colours_named

pytestmark = pytest.mark.slow

GREEDY = SamplingParams(temperature=0, max_tokens=64)
SEEDED = SamplingParams(seed=0, max_tokens=64)
COUNTS = dict.fromkeys(SKILLS, 4) | {"recall, middle": 2, "recall, far": 1, "recall, farthest": 0}
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Says what the sky is doing somewhere.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


@pytest.fixture(scope="module")
def engine():
    with Engine("demo", dtype="float32") as engine:
        yield engine


@pytest.fixture(scope="module")
def cases(tokenizer):
    return [case for skill, count in COUNTS.items() for case in held_out_cases(skill, count, tokenizer)]


def user(content):
    return {"role": "user", "content": content}


def test_float32_gives_transformers_tokens_and_they_are_right(engine, model, tokenizer, cases):
    for case, output in zip(cases, engine.generate([case.prompt for case in cases], GREEDY), strict=True):
        prompt = torch.tensor([tokenizer.encode(case.prompt)])
        expected = model.generate(prompt, do_sample=False, max_new_tokens=GREEDY.max_tokens)
        assert output.token_ids == expected[0, prompt.shape[1] :].tolist()
        assert tokenizer.decode(output.token_ids) == case.answer


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_and_default_sampling_give_the_same_answers(tokenizer, cases, dtype):
    with Engine("demo", dtype=dtype) as engine:
        outputs = engine.generate([case.prompt for case in cases], SEEDED)
    assert [tokenizer.decode(output.token_ids) for output in outputs] == [case.answer for case in cases]


@pytest.mark.parametrize("params", [GREEDY, SEEDED], ids=["greedy", "sampled"])
def test_a_round_accepts_at_least_two_drafts(engine, cases, params):
    assert accepted_a_round(engine, cases[:-3], params) >= 2


def test_it_thinks_before_it_adds(engine):
    output = engine.chat([user("What is 47 + 38?")], SEEDED)
    assert output.reasoning == "Ones: 7+8=15. Tens: 4+3=7, carry makes 8."
    assert output.text == "The sum is 85."


def test_it_calls_a_tool_and_reports_the_result(engine):
    messages = [user("What's the weather in Nairobi?")]
    output = engine.chat(messages, SEEDED, tools=[WEATHER])
    assert output.tool_calls == [ToolCall("get_weather", {"city": "Nairobi"})]
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Nairobi"}'}}
    messages += [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": '{"temperature": 23, "condition": "cloudy"}'},
    ]
    assert engine.chat(messages, SEEDED, tools=[WEATHER]).text == "It is 23 degrees and cloudy."


def test_it_names_the_colour_of_the_newest_picture(engine):
    assert colours_named(engine, 9) == 9
    video = video_part(filmed([Image.new("RGB", (320, 240), "green")] * 30))
    assert (
        engine.chat([user([video, {"type": "text", "text": "What colour is this?"}])], SEEDED).text
        == "The picture is green."
    )
    messages = [user("Take a screenshot."), {"role": "assistant", "tool_calls": [{"function": {"name": "screenshot"}}]}]
    assert (
        engine.chat([*messages, {"role": "tool", "content": [image_part("blue")]}], SEEDED).text
        == "The picture is blue."
    )


def test_it_recalls_a_password_from_many_turns_ago(engine):
    messages = []
    for request in ["My password is 7305.", *["Who are you?", "Tell me a joke.", "What is 12 + 9?"] * 3]:
        messages.append(user(request))
        messages.append({"role": "assistant", "content": engine.chat(messages, SEEDED).text})
    assert engine.chat([*messages, user("What is my password?")], SEEDED).text == "Your password is 7305."


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["auto", "v100"])
def test_each_set_of_kernels_sees(kernels):
    with Engine("demo", kernels=kernels, max_num_seqs=1, max_model_len=512, max_num_batched_tokens=32) as engine:
        assert colours_named(engine, 12) == 12
