"""Times whole answers with the depths that the scheduler chooses, on texts whose acceptance is imposed."""

import random
import time

from flashover.bench.results import Speculation
from flashover.bench.workloads import Workload
from flashover.frontend.params import SamplingParams
from flashover.launch.engine import Engine
from flashover.wire.startup import TEXTS


def measure(engine: Engine, workload: Workload) -> Speculation:
    """The time runs from the first token to the last, so it includes the scheduler's finding out what pays."""
    rng, text = random.Random(workload.key), TEXTS.index(workload.key.removeprefix("speculate-"))
    prompt = [text, *rng.choices(range(engine.limits.vocabulary), k=workload.prompt - 1)]
    params = SamplingParams(max_tokens=workload.answer, ignore_eos=True, seed=0)
    before = engine._frontend.client.load.drafted
    arrivals = [time.perf_counter() for _ in engine.stream([prompt], [params])]
    tokens, steps = workload.answer - 1, len(arrivals) - 1
    drafted = engine._frontend.client.load.drafted - before
    return Speculation(tokens / (arrivals[-1] - arrivals[0]), tokens / steps, drafted / steps)
