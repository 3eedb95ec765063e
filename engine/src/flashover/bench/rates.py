"""Times decoding, rounds and prefill, and works out their rooflines from what the steps really read."""

import math
import random
import time
from contextlib import closing
from itertools import pairwise

from flashover.bench import over_http
from flashover.bench.results import Figure, Hardware, Speculation
from flashover.bench.workloads import Workload
from flashover.frontend.params import SamplingParams
from flashover.launch.engine import Engine
from flashover.plan import roofline
from flashover.plan.memory import RankFootprint
from flashover.spec.config import ExpertsConfig
from flashover.spec.errors import EngineError
from flashover.spec.settings import Settings
from flashover.wire.reports import Breakdown, Trace
from flashover.wire.startup import TEXTS

_RUNS = 3
_TRACED_STEPS = 16


def measure(engine: Engine, workload: Workload, settings: Settings, hardware: Hardware) -> Figure:
    """Logits that are not finite fail their request, and so raise here."""
    census, limits = engine._frontend.census, engine.limits
    config = census.config
    if workload.kind != "prefill":
        engine._report(steady=True)
        _accustom_cache(engine, workload)
    before = engine._report(steady=True).experts  # starts the counts afresh
    if workload.kind == "prefill":
        rates = [workload.prompt / _arrivals(engine, _prompts(engine, workload, run), 1)[0][0] for run in range(_RUNS)]
    else:
        send = over_http.arrivals if workload.kind == "http" else _arrivals
        rates = steady_rates(send(engine, _prompts(engine, workload), workload.answer))
    report = engine._report()
    choices, misses = report.experts.choices - before.choices, report.experts.misses - before.misses
    used = check_routing(report.expert_tokens, config.experts)

    int8 = settings.dense_dtype == "int8", settings.kv_cache_dtype == "int8"
    footprint = RankFootprint(
        census, range(config.layers), 1, report.dtype, True, {}, limits.drafts, *int8, settings.draft_vocabulary
    )
    if workload.kind == "prefill":
        read: list[float] = [sum(count > 0 for count in layer) for layer in report.expert_tokens]
        moved = roofline.step_bytes(footprint, 1, workload.prompt, read)
        seconds = {
            "memory": moved * math.ceil(workload.prompt / limits.step_tokens) / hardware.copy_bandwidth,
            "products": roofline.layer_operations(config, workload.prompt) / hardware.product_rate,
        }
        if hardware.link_bandwidth and (plan := engine._leader.status.plan):
            missing = plan["experts"]["total"] - plan["experts"]["device"]
            seconds["link"] = missing * math.ceil(workload.prompt / limits.step_tokens) / hardware.link_bandwidth
        bound = max(seconds, key=seconds.__getitem__)
        best = workload.prompt / seconds[bound]
    else:
        read = [count / report.decode_steps for count in report.decode_experts_read]
        rows, context = workload.rows(limits), workload.prompt + workload.answer // 2
        if workload.kind == "round":
            moved = roofline.round_bytes(footprint, context, read)
        else:
            moved = roofline.step_bytes(footprint, rows, context, read)
        seconds = {"memory": moved / hardware.copy_bandwidth}
        if misses and hardware.link_bandwidth:  # a layer waits for its experts, so the two times add up
            steps = choices / (rows * (1 + limits.drafts) * config.layers * config.experts.active)
            seconds["link"] = (report.experts.fetched_bytes - before.fetched_bytes) / steps / hardware.link_bandwidth
        bound, best = max(seconds, key=seconds.__getitem__), rows / sum(seconds.values())
    hit_rate = 1 - misses / choices if choices and workload.kind != "prefill" else None
    return Figure(workload, rates, best, bound, moved, used, report.peak_memory, limits, hit_rate)


def measure_speculation(engine: Engine, workload: Workload) -> Speculation:
    """The time runs from the first token to the last, so it includes the scheduler's finding out which depth pays."""
    _accustom_cache(engine, workload)
    (prompt,), client = _prompts(engine, workload), engine._frontend.client
    prompt[0], before = TEXTS.index(workload.key.removeprefix("speculate-")), client.load.drafted
    # After a random prompt a trained model may loop. Its repeats would be looked up, whatever acceptance is imposed.
    (arrivals,) = _arrivals(engine, [prompt], workload.answer, penalty=2.0)
    tokens, steps = workload.answer - 1, len(arrivals) - 1
    return Speculation(tokens / (arrivals[-1] - arrivals[0]), tokens / steps, (client.load.drafted - before) / steps)


def _accustom_cache(engine: Engine, workload: Workload) -> None:
    """The expert cache starts with no sense of what is used."""
    if engine.limits.pass_seconds:
        _arrivals(engine, _prompts(engine, workload, _RUNS), workload.answer)


def break_down(engine: Engine, workload: Workload) -> Breakdown:
    """Trace full decode steps, or the step in the middle of a prompt."""
    limits = engine.limits
    if workload.kind == "prefill":
        step = min(workload.prompt, limits.step_tokens)
        trace = Trace(decoding=False, tokens=step // 2 + 1, skip=workload.prompt // step // 2, steps=1)
        prompts, answer = _prompts(engine, workload, _RUNS), 1
    else:  # the same prompts as were timed, in case their prefill can be reused
        trace = Trace(decoding=True, tokens=workload.rows(limits) * (limits.drafts + 1), skip=2, steps=_TRACED_STEPS)
        prompts, answer = _prompts(engine, workload), workload.answer
    engine._report(trace=trace, steady=True)
    _arrivals(engine, prompts, answer, enough=trace.skip + trace.steps + 4)
    if (breakdown := engine._report().breakdown) is None:
        raise EngineError(
            "The profiler recorded no kernel. Run it under no other profiler, and where CUPTI is allowed."
        )
    return breakdown


def steady_rates(arrivals: list[list[float]]) -> list[float]:
    """The rates of consecutive runs of one sequence's steps, while every sequence is decoding."""
    begin, end = max(times[0] for times in arrivals), min(times[-1] for times in arrivals)
    steps = [moment for moment in arrivals[0] if begin <= moment <= end]
    if len(steps) <= _RUNS:
        raise EngineError("The sequences never decoded together, since their prompts were read too slowly.")
    marks = [run * (len(steps) - 1) // _RUNS for run in range(_RUNS + 1)]
    return [len(arrivals) * (last - first) / (steps[last] - steps[first]) for first, last in pairwise(marks)]


def experts_in_use(tokens: list[int]) -> float:
    """The number of equally loaded experts that would have the same entropy."""
    total = sum(tokens)
    return math.exp(-sum(count / total * math.log(count / total) for count in tokens if count))


def check_routing(expert_tokens: list[list[int]], config: ExpertsConfig) -> float:
    """Return the fewest in use in any layer. A few busy ones stay in the cache, which would flatter every figure."""
    used = [experts_in_use(tokens) for tokens in expert_tokens]
    if config.active < config.count and min(used) < config.active + (config.count - config.active) / 10:
        raise EngineError(
            f"Routing collapsed: layer {used.index(min(used))} spread its tokens over only {min(used):.1f} of "
            f"{config.count} experts, so the figures would mean nothing. Check the weights, and try --dtype bfloat16 "
            "if the card has it."
        )
    return min(used)


def _prompts(engine: Engine, workload: Workload, run: int = 0) -> list[list[int]]:
    rng = random.Random(f"{workload.key} {run}")  # no prompt may begin like that of another workload or run
    return [rng.choices(range(engine.limits.vocabulary), k=workload.prompt) for _ in range(workload.sequences)]


def _arrivals(
    engine: Engine, prompts: list[list[int]], answer: int, enough: float = math.inf, penalty: float = 0.0
) -> list[list[float]]:
    """The seconds from sending to each step of each answer. It stops early once all have had `enough` steps."""
    params = [
        SamplingParams(max_tokens=answer, ignore_eos=True, seed=seed, frequency_penalty=penalty)
        for seed in range(len(prompts))
    ]
    arrivals: list[list[float]] = [[] for _ in prompts]
    start = time.perf_counter()
    with closing(engine.stream(prompts, params)) as outputs:
        for output in outputs:
            arrivals[output.index].append(time.perf_counter() - start)
            if min(map(len, arrivals)) >= enough:
                break
    return arrivals
