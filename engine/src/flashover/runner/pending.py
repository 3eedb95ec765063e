"""A step that the device may still be running."""

from math import isfinite

import torch
from torch import Tensor

from flashover.runner.sampler import Scores
from flashover.wire.steps import RowResult, StepPlan, StepResult, TokenScore


class PendingStep:
    """Collects what a step sends to the host, and then makes its result."""

    def __init__(self, plan: StepPlan, alternatives: list[int | None]) -> None:
        self._plan, self._alternatives = plan, alternatives
        self.known: list[list[Scores]] = [[] for _ in plan.rows]  # each row's scores of given tokens
        self._tokens: list[Tensor] = []  # these, the scores and the drafts cover the rows that sample, in order
        self._scores: list[Scores] = []
        self._drafts = torch.empty(0, 1)
        self._done: torch.cuda.Event | None = None

    def add_tokens(self, tokens: Tensor, logits: Tensor) -> None:
        """`tokens` is [rows, width], for the next rows that sample. A negative one ends its row, and -1 fails it."""
        pairs = zip(self._plan.rows, self._alternatives, strict=True)
        if wanted := [count for row, count in pairs if row.sample and count is not None]:
            self._scores.append(Scores.of(logits, tokens.flatten(), max(wanted)))
        self._tokens.append(_to_host(tokens))

    def add_drafts(self, drafts: Tensor) -> None:
        self._drafts = _to_host(drafts)

    def close(self, device: torch.device) -> "PendingStep":
        if device.type == "cuda":
            self._done = torch.cuda.current_stream().record_event()
        return self

    def result(self) -> StepResult:
        """Wait for the device. Any thread may call this."""
        if self._done is not None:
            self._done.synchronize()
        tokens, drafts = (row for part in self._tokens for row in part.tolist()), iter(self._drafts.tolist())
        scores, rows = (score for part in self._scores for score in part.read()), []
        for row, pieces, alternatives in zip(self._plan.rows, self.known, self._alternatives, strict=True):
            known = [score for piece in pieces for score in piece.read()]
            drawn: list[int] = next(tokens) if row.sample else []
            ahead: list[int] = next(drafts, []) if row.sample else []
            own = [next(scores) for _ in drawn] if self._scores else []
            if not all(isfinite(each.logprob) for each in known):
                rows.append(RowResult(failed=True))
                continue
            good = [token for token in drawn if token >= 0]
            own = (
                [] if alternatives is None else [TokenScore(x.logprob, x.top[:alternatives]) for x in own[: len(good)]]
            )
            rows.append(RowResult(good, own, known, -1 in drawn, ahead))
        return StepResult(self._plan.step, rows)


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)  # on a CPU too, the next step reuses its memory
