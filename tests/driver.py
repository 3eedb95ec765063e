"""Drives a `Runner` by hand, without a scheduler, and reads its logits."""

import random
from dataclasses import replace
from math import ceil

import torch

from flashover.checkpoint.opening import open_checkpoint
from flashover.kernels.kernel_set import Kernels
from flashover.plan import planner
from flashover.plan.types import Place
from flashover.runner.build import build
from flashover.runner.device import choose_device, survey
from flashover.spec.settings import Settings
from flashover.wire.steps import Admission, Row, Sampling, StepPlan

DEFAULTS = Settings(device="cpu", dtype="float32", max_num_seqs=4, max_num_batched_tokens=512)
GREEDY, ALONE = Sampling(), Place()


class Driver:
    def __init__(self, model, kernels: Kernels | None = None, hf_overrides=None, plan=None, place=ALONE, **settings):
        checkpoint = open_checkpoint(str(model), hf_overrides)
        self.vocabulary = checkpoint.config.vocabulary
        settings = replace(DEFAULTS, **settings)
        plan = plan or planner.plan(checkpoint.census, [survey(choose_device(settings.device))], settings)
        built = build(settings, checkpoint, lambda *_: None, plan, place, kernels)
        self.runner, self.summary, self.built = built.runner, built.summary, built
        self.free = random.Random(0).sample(range(self.runner.limits.pages), self.runner.limits.pages)
        self.pages, self.lengths, self.known, self.admissions = {}, {}, {}, []

    def admit(self, slot, tokens, sampling=GREEDY, prompt_length=None):
        self.free += self.pages.get(slot, [])
        self.pages[slot], self.lengths[slot], self.known[slot] = [], 0, len(tokens)
        self.admissions.append(Admission(slot, list(tokens), prompt_length or len(tokens), sampling))

    def launch(self, counts, score=False, drawn=None):
        """Queue a step that runs `counts[slot]` tokens of each slot."""
        rows = []
        for slot, count in counts.items():
            self.lengths[slot] += count
            missing = ceil(self.lengths[slot] / self.runner.limits.page_size) - len(self.pages[slot])
            pages = [self.free.pop() for _ in range(missing)]
            self.pages[slot] += pages
            sample = self.lengths[slot] == self.known[slot]
            self.known[slot] += sample
            rows.append(Row(slot, count, pages, sample, score, [drawn[slot]] if drawn else []))
        admissions, self.admissions = self.admissions, []
        return self.runner.launch(StepPlan(0, rows, admissions))

    def step(self, counts, score=False):
        return dict(zip(counts, self.launch(counts, score).result().rows, strict=True))

    def generate(self, prompts, count, sampling=GREEDY):
        for slot, prompt in enumerate(prompts):
            self.admit(slot, prompt, sampling)
        steps = [self.step({slot: len(prompt) for slot, prompt in enumerate(prompts)})]
        steps += [self.step(dict.fromkeys(range(len(prompts)), 1)) for _ in range(count - 1)]
        return [[step[slot].tokens[0] for step in steps] for slot in range(len(prompts))]

    def logits(self, prompts, steps=None):
        """Return every position's logits for each prompt. `steps` lists each step's counts; the default is one."""
        found, stage = [], self.runner.stage
        advance = stage.advance

        def record(streams, batch):
            advance(streams, batch)
            found.append((batch.slots.cpu(), stage.logits(streams).cpu()))
            return streams

        stage.advance = record
        for slot, prompt in enumerate(prompts):
            self.admit(slot, [*prompt, 0])  # the extra token keeps every step out of the graphs
        for counts in steps or [{slot: len(prompt) for slot, prompt in enumerate(prompts)}]:
            self.step(counts)
        del stage.advance
        slots, logits = (torch.cat(column) for column in zip(*found, strict=True))
        return [logits[slots == slot] for slot in range(len(prompts))]


def dense_matrices(stage):
    """Every matrix of a whole model's stage, apart from the embedding and the routed experts."""
    layers, reads = list(stage.layers), [stage.read_for_head]
    matrices = [stage.head.weight, stage.layers[1].ple.project]
    if (drafter := stage.drafter) is not None:
        layers.append(drafter.layer)
        reads.append(drafter.read_for_head)
        matrices += drafter.from_token, drafter.from_stream
    for layer in layers:
        reads += layer.read_for_mixer, layer.read_for_experts
        matrices += layer.mixer.project, layer.mixer.output, layer.experts.project, layer.experts.shared_down
    return matrices + [matrix for read in reads for matrix in (read.weights.down, read.weights.up)]
