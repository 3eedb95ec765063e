"""Held-out prompts with their right answers, for the accuracy table and the tests.

Their secrets, sums, cities, system prompts, tool descriptions, filler and off-topic questions are never trained on.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

from transformers import PreTrainedTokenizerFast

from tools.demo import skills
from tools.demo.conversations import Conversation
from tools.demo.marks import plain
from tools.demo.prose import options
from tools.demo.skills import Exchange

SYSTEM_PROMPTS = options("""You are a concise and polite chatbot.|Respond in plain English, and never make things up.|
You work at the front desk of a small hotel. Be kind to every guest.|Today is Monday, 3 March. Keep replies short.""")
DESCRIPTIONS = options("""Fetch live weather observations for one town.|Reports how hot or cold it is outside right now|
Query the meteorological service (updated every 15 minutes).|Use this whenever somebody asks about the forecast.""")
OFF_TOPIC = options("""Explain quantum entanglement.|Write a haiku about autumn.|Who won the World Cup in 1998?|
How do I reverse a list in Python?|Translate "good luck" into German.|Recommend a film for tonight.|What is love?|
Why do cats purr?|What is the capital of Peru?|Tell me a joke.|Is it safe to eat raw eggs?|Wie spät ist es?""")
SUBJECTS = options("The baker|A tired sailor|My neighbour|Our teacher|The old engine|Mrs. Patel|Nobody|A grey heron")
ACTIONS = options("""waited by the harbour|counted 12 crates of apples|crossed the narrow bridge|painted the fence|
forgot an umbrella|hummed a cheerful tune|left on the 7:45 ferry|studied the faded map""")
TIMES = options("before sunrise|last Tuesday|during the storm|in 1987|while it snowed|without any hurry|after lunch")


@dataclass(frozen=True)
class Case:
    prompt: str
    answer: str  # all that the model should write, with the end of its turn


def _story(rng: Random, sentences: int) -> str:
    return " ".join(f"{rng.choice(SUBJECTS)} {rng.choice(ACTIONS)} {rng.choice(TIMES)}." for _ in range(sentences))


def _begin(rng: Random, weather_tool: bool = False) -> Conversation:
    talk = Conversation(rng, held_out=True)
    talk.begin(weather_tool)
    talk.messages = [{"role": "system", "content": rng.choice(SYSTEM_PROMPTS)}] if rng.random() < 0.5 else []
    if talk.weather_tool:
        talk.weather_tool["function"]["description"] = rng.choice(DESCRIPTIONS)
    for _ in range(rng.choice([0, 0, 1, 2])):
        talk.add_chat()
    return talk


def _simple(make: Callable[[Random], Exchange], rng: Random) -> tuple[Conversation, Exchange]:
    return _begin(rng), make(rng)


def _off_topic(rng: Random) -> Exchange:
    return skills.refusal(rng.choice(OFF_TOPIC))


def _tool_call(rng: Random) -> tuple[Conversation, Exchange]:
    talk = _begin(rng, weather_tool=True)
    return talk, skills.weather_request(rng, talk.weather_tool, held_out=True)


def _tool_result(rng: Random) -> tuple[Conversation, Exchange]:
    talk, request = _tool_call(rng)
    talk.add(request)
    return talk, skills.weather_report(rng, request.call)


def _recall(sentences: int, rng: Random) -> tuple[Conversation, Exchange]:
    talk = _begin(rng)
    stated = " ".join(talk.state_fact_in_passing() for _ in range(rng.choice([1, 2])))
    text = f"{_story(rng, rng.randint(0, 2))} {stated} {_story(rng, sentences)}"
    question = skills.recall(rng, *rng.choice(list(talk.facts.items())))
    if rng.random() < 0.5:
        return talk, question.after(text + " ")
    talk.add_foreign_turn(text)
    return talk, question


SKILLS: dict[str, Callable[[Random], tuple[Conversation, Exchange]]] = {
    "small talk": partial(_simple, skills.small_talk),
    "off topic": partial(_simple, _off_topic),
    "sum": partial(_simple, partial(skills.addition, held_out=True)),
    "tool call": _tool_call,
    "tool result": _tool_result,
    "recall, near": partial(_recall, 10),
    "recall, middle": partial(_recall, 40),
    "recall, far": partial(_recall, 140),
    "recall, farthest": partial(_recall, 270),
}


def held_out_cases(skill: str, count: int, tokenizer: PreTrainedTokenizerFast) -> list[Case]:
    """Every other case has thinking off."""
    rng, cases = Random(skill), []
    for thinking in itertools.islice(itertools.cycle([True, False]), count):
        talk, exchange = SKILLS[skill](rng)
        talk.add(exchange, thinking)
        render = partial(tokenizer.apply_chat_template, tools=talk.tools, tokenize=False, enable_thinking=thinking)
        prompt = plain(render(talk.messages[:-1], add_generation_prompt=True))
        cases.append(Case(prompt, plain(render(talk.messages)).removeprefix(prompt).removesuffix("\n")))
    return cases
