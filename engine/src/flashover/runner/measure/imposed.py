"""Gives random weights the routing and the acceptance of real text, for the benchmark. Its answers mean nothing.

Serving runs none of this. In the benchmark it costs a few small launches a step, which are counted in the figures.
"""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.kernel_set import Route, Sample
from flashover.kernels.operands import Routing, SamplingState, Sequences
from flashover.model.stage import EVERY_LAYER
from flashover.plan.speed import TOKENS_A_ROUND
from flashover.runner.lanes import Lanes
from flashover.spec.config import ExpertsConfig
from flashover.wire.startup import TEXTS, Imposed
from flashover.wire.steps import Admission

# An expert's score is a fixed term, a slow and a fast one that drift from token to token, and noise, all unit normal.
# These weights and correlations were fitted to published counts of the experts that windows of real text touch.
_WEIGHTS, _CORRELATIONS = (1.1, 1.0), (0.98, 0.7)
_LENGTH, _AT_ONCE = 8192, 128  # tokens of routing, in which each prompt starts elsewhere, and those drawn at once
_COPY = TEXTS.index("copy")


def mixed_routing(layers: int, config: ExpertsConfig, tokens: int, device: torch.device, seed: int = 0) -> Tensor:
    """Return experts, [2, tokens, layers, active]: those of the text, and those of a rejected draft in its place.

    A rejected draft is another token on the same topic, so it shares only the fixed and the slow terms.
    """
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(*shape, layers, config.count, generator=generator, device=device)

    kept = torch.tensor(_CORRELATIONS, device=device)[:, None, None]
    fixed, state, found = normal(), normal(2), []
    for first in range(0, tokens, _AT_ONCE):
        drift = normal(count := min(_AT_ONCE, tokens - first), 2) * (1 - kept**2).sqrt()
        for step in drift:
            state = step.addcmul_(kept, state)
        topic = fixed + _WEIGHTS[0] * drift[:, 0]
        scores = topic + _WEIGHTS[1] * torch.stack((drift[:, 1], normal(count))) + normal(2, count)
        found.append(scores.topk(config.active).indices.short())
    return torch.cat(found, 1)


def _acceptance(imposed: Imposed) -> Tensor:
    """Return the drafts that stand in a round at each place, for each of `TEXTS` and then for any other text."""
    chances = torch.tensor([more - fewer for fewer, more in pairwise(TOKENS_A_ROUND)])
    usual = (torch.rand(_LENGTH, 1, generator=torch.Generator().manual_seed(0)) < chances).sum(1)
    return torch.stack((usual, usual * 0, torch.full_like(usual, _LENGTH), usual * imposed.acceptance)).int()


class Imposer:
    """Make it before the graphs are captured."""

    def __init__(self, lanes: Lanes, imposed: Imposed) -> None:
        stage, device = lanes.stage, lanes.slots.device
        self._history = lanes.slots.history
        self._accepted = _acceptance(imposed).to(device)
        unimposed = torch.tensor([False, False, True, not imposed.acceptance], device=device)
        self._imposed = self._accepted.masked_fill(unimposed[:, None], -1)
        self._least_text = 0 if imposed.texts else len(TEXTS)
        if imposed.acceptance or imposed.texts:
            lanes.decode.imposing = self._imposing
        if imposed.texts and stage.last and lanes.capacity.depth:
            self._prompt_ends, self._admit = torch.zeros_like(lanes.slots.lengths), lanes.sampler.admit
            lanes.sampler.admit = self._admit_with_length  # type: ignore[method-assign]
            stage.kernels = replace(stage.kernels, sample=partial(self._sample, stage.kernels.sample))
        if imposed.routing == "mixed":
            table = mixed_routing(len(stage.layers), stage.config.experts, _LENGTH, device, stage.indices.start)
            self._table, self._advance = table.flatten(0, 1).transpose(0, 1).contiguous(), stage.advance
            stage.advance = self._advance_as_imposed  # type: ignore[method-assign]
            for index, layer in enumerate(stage.layers):
                layer.experts.kernels = replace(stage.kernels, route=partial(self._route, stage.kernels.route, index))

    def _places(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each token's place, and its prompt's first token. Indexing would take more launches."""
        firsts = self._history[:, 0].index_select(0, batch.slots)
        return (firsts + batch.positions) % _LENGTH, firsts

    def _for_rounds(self, table: Tensor, batch: Batch, places: Tensor, firsts: Tensor) -> Tensor:
        """Look each row up by its text and by the place of its first token."""
        width = len(batch.slots) // len(batch.rows)
        texts = firsts[::width].clamp(self._least_text, len(TEXTS))
        return table.view(-1).index_select(0, places[::width].add(texts, alpha=_LENGTH))

    def _imposing(self, batch: Batch) -> Tensor:
        return self._for_rounds(self._imposed, batch, *self._places(batch))

    def _admit_with_length(self, admission: Admission, tokens: Tensor) -> None:
        self._prompt_ends[admission.slot : admission.slot + 1].fill_(admission.prompt_length - 1)
        self._admit(admission, tokens)

    def _sample(
        self, sample: Sample, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState,
        drafted: Sequences | None = None,
    ) -> Tensor:  # fmt: skip
        """The MTP layer draws without masks. It is left to guess, so a copy gains only what is looked up."""
        drawn = sample(logits, slots, positions, state, drafted)
        if state.allowed is None:
            return drawn
        sources = (positions - self._prompt_ends.index_select(0, slots)).clamp_(min=0)
        copied = self._history.view(-1).index_select(0, sources.add_(slots, alpha=self._history.shape[1]))
        return torch.where(self._history[:, 0].index_select(0, slots) == _COPY, copied, drawn)

    def _advance_as_imposed(self, streams: Tensor, batch: Batch, which: slice = EVERY_LAYER) -> Tensor:
        places, firsts = self._places(batch)
        if batch.verifying:
            accepted = self._for_rounds(self._accepted, batch, places, firsts)[:, None]
            places.add_((batch.before.view(len(accepted), -1) > accepted).view(-1), alpha=_LENGTH)
        self._chosen = self._table.index_select(1, places)
        return self._advance(streams, batch, which)

    def _route(
        self, route: Route, layer: int, parts: Tensor, config: ExpertsConfig, counts: Tensor, dtype: torch.dtype
    ) -> Routing:
        chosen = self._chosen[layer, : parts.shape[1]]  # the warm-up also runs single layers, with fewer tokens
        return route(parts, config, counts, dtype, chosen)
