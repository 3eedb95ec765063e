"""What a step adds to its sequences. The last slot is the spare one, whose length stays 0."""

import torch
from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.operands import Endings, Sequences

REJECTED = -2  # in place of a token that follows a rejected draft


def extend(ends: Tensor, history: Tensor, slots: Tensor, positions: Tensor, tokens: Tensor | None) -> None:
    """Move each slot's entry in `ends` to just after its position, and put its token there, if there are any.

    A failed row's -1 is stored as 0, since the next step may be running before anyone hears of it.
    """
    ends[slots] = positions + 1
    ends[-1:].zero_()
    if tokens is not None:
        history[slots, positions + 1] = tokens.clamp(min=0)


def accept_drafts(
    drawn: Tensor, batch: Batch, sequences: Sequences, seen: Tensor, endings: Endings, out: Tensor,
    imposed: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return how many tokens of each row stand: its first, and its drafts up to one that differs from what was drawn.

    `drawn` has the token that follows each of the batch's. Those that follow one that stands join their sequence, are
    counted in `seen` and go to `out`, which gets REJECTED for the others.

    An answer's last token is drawn rather than accepted, and nothing stands after it. The slot's state then goes no
    further than the answer, even with one more round in flight, and can be cached.

    `imposed` has a number of drafts for each row to accept regardless, or -1.
    """
    slots, positions, drawn = (x.view(len(batch.rows), -1) for x in (batch.slots, batch.positions, drawn))
    history, width = sequences.history, slots.shape[1]
    own = history[slots, positions]
    ends = endings.stops[slots, own] | (positions >= endings.last_positions[slots])
    accepted = ((drawn[:, :-1] == own[:, 1:]) & ~ends[:, :1] & ~ends[:, 1:]).cumprod(1).sum(1, dtype=torch.int32)
    if imposed is not None:
        accepted = torch.where(imposed < 0, accepted, imposed.clamp(max=width - 1))
    stands = batch.before.view_as(slots) <= accepted[:, None]
    out.view_as(slots).copy_(torch.where(stands, drawn, REJECTED))
    history[slots, positions + 1] = torch.where(stands, drawn, 0).clamp(min=0)
    seen.index_put_((slots, drawn.clamp(min=0)), 2 * stands.int(), accumulate=True)
    for each in sequences.lengths, sequences.newest:
        extend(each, history, slots[:, 0], positions[:, 0] + accepted, None)
    return accepted + 1


def keep_streams(last: Tensor, streams: Tensor, slots: Tensor, counts: Tensor) -> None:
    """The rows of `streams` are equally long. Give each one's slot in `last` those of its last token that stands."""
    rows = streams.unflatten(0, (len(slots), -1))
    last[slots] = rows[torch.arange(len(slots), device=slots.device), counts - 1]
