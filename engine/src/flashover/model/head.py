"""The output head. Each rank holds a share of its rows, and every rank gets all the logits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from flashover.kernels.coarse import Coarse
from flashover.model.loading import Loader
from flashover.plan.sizes import draft_rows

_NEVER = 2**31 - 1


class Head:
    def __init__(self, load: Loader) -> None:
        self.kernels, self.group, self.vocabulary = load.kernels, load.group, load.config.vocabulary
        self.own = self.group.share(self.vocabulary)
        self.weight = load.head(self.own)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Return float32 [tokens, vocabulary]."""
        out = x.new_empty(len(x), self.vocabulary, dtype=torch.float32) if out is None else out
        return self.gather(partial(self.kernels.linear, x, self.weight), len(self.weight), out)

    def gather(self, fill: Callable[[Tensor], object], share: int, out: Tensor) -> Tensor:
        """Have `fill` write this rank's `share` of the columns of `out`, and take the rest from the other ranks."""
        own = out if self.group.width == 1 else out.new_empty(len(out), share)
        fill(own)
        return out if own is out else self.group.join_columns(own, out)


class DraftHead:
    """The head for drafts, which need not read all of it: a poor draft costs time, and never changes the answer.

    It may read a `copy` in 4 bits, and then only the rows that came out highest there. With a vocabulary for drafts,
    it reads the rows of the first tokens, which BPE orders by how common they are, those of the special tokens, and
    those of the tokens in the sequence's own prompt and answer.
    """

    def __init__(self, load: Loader, head: Head, copy: bool) -> None:
        self.head, group, own = head, load.group, head.own
        self.common = draft_rows(load.config, load.settings.draft_vocabulary, group.width)
        self.copy = Coarse.of(head.weight) if copy and not self.common else None
        if not self.common:
            return
        # Left where they are, the common rows would all be the first rank's work.
        share = group.share(self.common)
        self.weight = head.weight[: self.common] if group.width == 1 else load.head(share)
        least = torch.ones(head.vocabulary, dtype=torch.int32)  # times that a token must have been seen
        least[[token for token in load.special_tokens if token < head.vocabulary]] = 0
        least[: self.common] = _NEVER
        self.least_seen = least[own.start : own.stop].to(load.source.device)

    def __call__(self, x: Tensor, seen: Tensor, slots: Tensor, out: Tensor) -> Tensor:
        head, kernels, share = self.head, self.head.kernels, len(self.head.own)
        if (copy := self.copy) is not None:
            return head.gather(
                lambda own: kernels.rescore(kernels.linear_coarse(x, copy, own), x, head.weight), share, out
            )
        if not self.common:
            return head(x, out)
        wanted = seen[slots, head.own.start : head.own.stop] >= self.least_seen
        head.gather(partial(kernels.linear_where, x, head.weight, wanted), share, out)
        common = out.new_empty(len(x), self.common)
        out[:, : self.common] = head.gather(partial(kernels.linear, x, self.weight), len(self.weight), common)
        return out
