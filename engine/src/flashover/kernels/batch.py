"""The tokens of one step, as kernels see them."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

CHUNK = 64  # tokens that prefill kernels take at a time


@dataclass(frozen=True)
class Batch:
    """Rows laid end to end, each a run of one sequence's tokens. Integers are int32."""

    slots: Tensor  # [tokens] the slot of the token's sequence
    positions: Tensor  # [tokens] its position in that sequence
    before: Tensor  # [tokens] how many tokens of its row come before it
    after: Tensor  # [tokens] and after it
    rows: Tensor  # [rows, 2] first token, count
    chunks: Tensor  # [chunks, 2] first token, count: each row cut into runs of at most CHUNK, or single tokens
    rotation: Tensor  # [tokens, 2, 2, pairs] float32: (its own, its block's first token's) x (cosine, sine)
    history: Tensor  # [slots, positions] every slot's token ids
    page_table: Tensor  # [slots, pages]
    page_size: int
    longest: int  # no position reaches this
    on_card: bool = False  # every expert is known to be on the card, so none is looked for
    round: "Batch | None" = None  # its first rows by themselves, if they have drafts and the others have none

    @cached_property
    def without_round(self) -> "Batch":
        """Those rows are in the spare slot instead, where they change no sequence's state."""
        assert self.round is not None
        slots = self.slots.clone()
        slots[: len(self.round.slots)].fill_(self.spare)
        return replace(self, slots=slots, round=None)

    @property
    def spare(self) -> int:
        """The slot of the rows that only fill a step up."""
        return len(self.history) - 1

    @property
    def decoding(self) -> bool:
        """Whether every chunk is one token."""
        return len(self.chunks) == len(self.slots)

    @property
    def verifying(self) -> bool:
        """Whether the rows are equally long, and each is a token and its drafts."""
        return self.decoding and len(self.rows) < len(self.slots)
