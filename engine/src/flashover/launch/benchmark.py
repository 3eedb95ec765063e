"""Times fixed workloads through the engine's own processes and scheduler, and works out their rooflines."""

import math
import random
import time
from dataclasses import dataclass
from statistics import median

from flashover.launch.engine import Engine
from flashover.plan import roofline
from flashover.server.params import SamplingParams
from flashover.spec.config import ExpertsConfig
from flashover.spec.errors import EngineError
from flashover.spec.formats import item_size
from flashover.wire.steps import Limits, Report

_RUNS = 3


@dataclass(frozen=True)
class Work:
    name: str
    sequences: int
    prompt: int
    answer: int  # 1 times the prefill; more times the decoding

    def fits(self, limits: Limits) -> bool:
        length = self.prompt + self.answer
        pages = self.sequences * math.ceil(length / limits.page_size)
        return self.sequences <= limits.slots and length <= limits.max_model_len and pages <= limits.pages


WORKS = (
    Work("Decode, 1 sequence, 1K context", 1, 1024, 256),
    Work("Decode, 1 sequence, 64K context", 1, 65536, 256),
    Work("Decode, 8 sequences, in total", 8, 1024, 256),
    Work("Prefill, 8K prompt", 1, 8192, 1),
    Work("Prefill, 64K prompt", 1, 65536, 1),
    Work("Prefill, the whole context of 256K", 1, 262143, 1),
)


@dataclass(frozen=True)
class Figure:
    """Rates are tokens a second."""

    rates: list[float]  # one for each run
    step_bytes: float
    roofline: float
    bound: str  # "memory" or "products"
    report: Report

    @property
    def rate(self) -> float:
        return median(self.rates)


def measure(engine: Engine, work: Work) -> Figure:
    """Logits that are not finite fail their request, and so raise here."""
    census = engine._frontend.census
    config, rng = census.config, random.Random(work.name)  # no prompt may begin like an earlier one
    engine._report()  # starts the counts afresh
    rates = []
    for run in range(_RUNS):
        prompts = [rng.choices(range(config.vocabulary), k=work.prompt) for _ in range(work.sequences)]
        rates.append(_time(engine, prompts, work.answer, run))
    report = engine._report()
    check_routing(report.expert_tokens, config.experts)

    itemsize = item_size(report.dtype)
    if work.answer > 1:
        read = [count / report.decode_steps for count in report.decode_experts_read]
        moved = roofline.step_bytes(census, itemsize, work.sequences, work.prompt + work.answer // 2, read)
        return Figure(rates, moved, work.sequences * report.copy_bandwidth / moved, "memory", report)
    read = [sum(count > 0 for count in layer) for layer in report.expert_tokens]
    moved = roofline.step_bytes(census, itemsize, 1, work.prompt, read)
    seconds = {
        "memory": moved * report.steps / _RUNS / report.copy_bandwidth,
        "products": roofline.layer_operations(config, work.prompt) / report.product_rate,
    }
    bound = max(seconds, key=seconds.__getitem__)
    return Figure(rates, moved, work.prompt / seconds[bound], bound, report)


def experts_in_use(tokens: list[int]) -> float:
    """The number of equally loaded experts that would have the same entropy."""
    total = sum(tokens)
    return math.exp(-sum(count / total * math.log(count / total) for count in tokens if count))


def check_routing(expert_tokens: list[list[int]], config: ExpertsConfig) -> None:
    """A few busy experts stay in the cache and fill whole tiles, which would flatter every figure."""
    least = config.active + (config.count - config.active) / 10
    for layer, tokens in enumerate(expert_tokens):
        if config.active < config.count and (used := experts_in_use(tokens)) < least:
            raise EngineError(
                f"Routing collapsed: layer {layer} spread its tokens over only {used:.1f} of {config.count} experts, "
                "so the figures would mean nothing. Check the weights, and try --dtype bfloat16 if the card has it."
            )


def _time(engine: Engine, prompts: list[list[int]], answer: int, seed: int) -> float:
    params = [
        SamplingParams(max_tokens=answer, ignore_eos=True, seed=seed * len(prompts) + index)
        for index in range(len(prompts))
    ]
    arrivals: list[list[float]] = [[] for _ in prompts]
    start = time.perf_counter()
    for output in engine.stream(prompts, params):
        arrivals[output.index] += [time.perf_counter()] * len(output.token_ids)
    if answer == 1:
        return len(prompts[0]) / (arrivals[0][0] - start)
    # Count only while every sequence is decoding, and whole steps of one sequence, which all the others share.
    begin, end = max(times[0] for times in arrivals), min(times[-1] for times in arrivals)
    steps = [moment for moment in arrivals[0] if begin <= moment <= end]
    if len(steps) < 2:
        raise EngineError("The sequences never decoded together. Raise --max-num-batched-tokens.")
    return len(prompts) * (len(steps) - 1) / (steps[-1] - steps[0])
