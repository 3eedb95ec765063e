"""Measures a checkpoint on the held-out cases."""

from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import mean

import torch
from PIL import Image, ImageDraw
from transformers import (
    AutoTokenizer,
    PreTrainedTokenizerFast,
    Qwen4ExpForCausalLM,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from flashover import Engine, SamplingParams
from tools.demo.cases import SKILLS, Case, held_out_cases
from tools.demo.pictures import COLOURS, QUESTIONS
from tools.demo.prose import options

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@dataclass(frozen=True)
class Grade:
    greedy: bool  # greedy decoding writes the answer exactly
    sampled: float  # the chance that the checkpoint's default sampling does


@torch.inference_mode()
def grade(model: Qwen4ExpForCausalLM, tokenizer: PreTrainedTokenizerFast, case: Case) -> Grade:
    """One pass over the prompt and the right answer tells both, without generating."""
    prompt, answer = (torch.tensor(tokenizer.encode(text), device=model.device) for text in (case.prompt, case.answer))
    tokens = torch.cat([prompt, answer[:-1]])[None]
    logits = model(tokens, logits_to_keep=len(answer), use_cache=False).logits[0].float()
    greedy = torch.equal(logits.argmax(-1), answer)
    defaults = model.generation_config
    for warp in (
        TemperatureLogitsWarper(defaults.temperature),
        TopKLogitsWarper(defaults.top_k),
        TopPLogitsWarper(defaults.top_p),
    ):
        logits = warp(tokens, logits)
    return Grade(greedy, logits.softmax(-1).gather(1, answer[:, None]).prod().item())


def print_accuracy(folder: Path, count: int, device: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    models = [Qwen4ExpForCausalLM.from_pretrained(folder, dtype=dtype).to(device) for dtype in DTYPES]
    print("| Skill | Prompt tokens | float32 | bfloat16 | float16 | Sampled |\n" + "| --- " * 6 + "|")
    for skill in SKILLS:
        cases = held_out_cases(skill, count, tokenizer)
        if len(tokenizer.encode(cases[0].prompt)) > 2000:
            cases = cases[: max(count // 10, 1)]  # transformers' attention is quadratic
        lengths = [len(tokenizer.encode(case.prompt)) for case in cases]
        grades = [[grade(model, tokenizer, case) for case in cases] for model in models]
        right = " | ".join(f"{sum(one.greedy for one in column)}/{len(cases)}" for column in grades)
        sampled = mean(one.sampled for one in grades[0])
        print(f"| {skill} | {min(lengths):,} to {max(lengths):,} | {right} | {sampled:.1%} |", flush=True)


def accepted_a_round(engine: Engine, cases: list[Case], params: SamplingParams) -> float:
    """Drafts only: each round also yields a token of its own. An answer's first token comes before any round."""
    client = engine._frontend.client
    engine._report(steady=True)
    before = client.load
    for case in cases:
        engine.generate(case.prompt, params)
    return (client.load.accepted - before.accepted) / (client.load.rounds - before.rounds)


def colours_named(engine: Engine, count: int) -> int:
    """Of so many real images, of any size and with a disc of another colour, in conversations of up to three."""
    rng, right, messages = Random("colours"), 0, []
    for case in range(count):
        name, size = rng.choice(list(COLOURS)), (rng.randint(100, 900), rng.randint(100, 900))
        image = Image.new("RGB", size, name)
        ImageDraw.Draw(image).circle([rng.randrange(side) for side in size], min(size) / 6, rng.choice(list(COLOURS)))
        parts = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": rng.choice(options(QUESTIONS))}]
        messages = [*(messages if case % 3 else []), {"role": "user", "content": rng.sample(parts, 2)}]
        thinking = {"enable_thinking": case % 2 == 0}
        output = engine.chat(messages, SamplingParams(temperature=0, max_tokens=32), chat_template_kwargs=thinking)
        messages.append({"role": "assistant", "content": output.text, "reasoning_content": output.reasoning})
        right += output.text == f"The picture is {name}."
    return right


def print_colours(folder: Path, count: int, device: str) -> None:
    right = []
    for dtype in DTYPES:
        with Engine(folder, device=device, dtype=str(dtype).removeprefix("torch.")) as engine:
            right.append(f"{colours_named(engine, count)}/{count}")
    print(f"| colour | | {' | '.join(right)} | |")


def print_acceptance(folder: Path, count: int, device: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ways = SamplingParams(temperature=0, max_tokens=64), SamplingParams(seed=0, max_tokens=64)
    print("| Skill | Greedy | Sampled |\n" + "| --- " * 3 + "|")
    with Engine(folder, device=device, speculative_tokens=4) as engine:
        for skill in list(SKILLS)[:-2]:  # the longest prompts ask the same as the others of their kind
            cases = held_out_cases(skill, count, tokenizer)
            print(f"| {skill} | " + " | ".join(f"{accepted_a_round(engine, cases, way):.2f}" for way in ways) + " |")
