"""The output head. Each rank holds a share of its rows, and every rank gets all the logits."""

import torch
from torch import Tensor

from flashover.kernels.int8 import Int8, Matrix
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
        return self.product(x, self.weight, out)

    def product(self, x: Tensor, weight: Matrix, out: Tensor, wanted: Tensor | None = None) -> Tensor:
        """`weight` and `wanted` cover this rank's share of the columns of `out`."""
        own = out if self.group.width == 1 else out.new_empty(len(x), len(weight))
        if wanted is None:
            self.kernels.linear(x, weight, own)
        else:
            self.kernels.linear_where(x, weight, wanted, own)
        return out if own is out else self.group.join_columns(own, out)


class DraftHead:
    """The head for drafts, which need not read all of it: a poor draft costs time, and never changes the answer.

    It may read a `copy` in 8 bits, if the head has more. With a vocabulary for drafts, it reads the rows of the
    first tokens, which BPE orders by how common they are, those of the special tokens, and those of the tokens in the
    sequence's own prompt and answer.
    """

    def __init__(self, load: Loader, head: Head, copy: bool) -> None:
        self.head, group, own = head, load.group, head.own
        self.common = draft_rows(load.config, load.settings.draft_vocabulary, group.width)
        if not self.common:
            self.weight: Matrix = Int8.of(head.weight) if copy and isinstance(head.weight, Tensor) else head.weight
            return
        # Left where they are, the common rows would all be the first rank's work.
        share = group.share(self.common)
        self.weight = head.weight[: self.common] if group.width == 1 else load.head(share)
        least = torch.ones(head.vocabulary, dtype=torch.int32)  # times that a token must have been seen
        least[[token for token in load.special_tokens if token < head.vocabulary]] = 0
        least[: self.common] = _NEVER
        self.least_seen = least[own.start : own.stop].to(load.source.device)

    def __call__(self, x: Tensor, seen: Tensor, slots: Tensor, out: Tensor) -> Tensor:
        head = self.head
        if not self.common:
            return head.product(x, self.weight, out)
        head.product(x, head.weight, out, seen[slots, head.own.start : head.own.stop] >= self.least_seen)
        out[:, : self.common] = head.product(x, self.weight, out.new_empty(len(x), self.common))
        return out
