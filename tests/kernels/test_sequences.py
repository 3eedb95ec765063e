import pytest
import torch

from flashover.kernels.operands import Endings, Sequences
from flashover.kernels.twins.sequences import REJECTED
from flashover.plan.types import Capacity
from flashover.runner.slots import Slots
from flashover.wire.steps import Row
from tests.kernels.cases import CONFIG, DEVICE, TWINS, clone, randn

VOCABULARY, STOP = 10, 9


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def accept(kernels, rows, drawn, last_positions, imposed=None):
    """Row r is in slot `len(rows) - 1 - r`, at a length of 3 more than that slot's number. A spare row follows them."""
    count, width = len(rows), len(rows[0])
    slots, order = Slots(CONFIG, Capacity(count + 1, 1, 64, 64, 0), DEVICE, TWINS), range(count - 1, -1, -1)
    for slot, row in zip(order, rows, strict=True):
        slots.lengths[slot] = 3 + slot
        slots.history[slot, 3 + slot : 3 + slot + width] = integers(row)
    batch = slots.batch(slots.layout([Row(slot, width) for slot in (*order, count)], 1), 64)
    seen, drawn = slots.lengths.new_zeros(count + 1, VOCABULARY), integers([*drawn, [0] * width]).flatten()
    endings = Endings(seen.bool(), integers([*last_positions[::-1], 0]))
    endings.stops[:, STOP] = True
    out, imposed = torch.empty_like(drawn), imposed and integers([*imposed, -1])
    counts = kernels.accept_drafts(drawn, batch, slots.sequences, seen, endings, out, imposed)
    return counts[:-1].tolist(), out.view(-1, width)[:-1].tolist(), seen, slots.sequences


@pytest.mark.parametrize(
    ("row", "drawn", "last_position", "imposed", "kept"),
    [
        ([1], [2], 60, None, 1),
        ([1, 2, 2, 4], [2, 2, 4, 2], 60, None, 4),
        ([1, 2, 3, 4], [2, 5, 4, 5], 60, None, 2),
        ([1, 2, STOP, 4], [2, STOP, 4, 5], 60, None, 2),
        ([STOP, 2, 3, 4], [2, 3, 4, 5], 60, None, 1),
        ([1, 2, 3, 4], [2, 3, 4, 5], 6, None, 3),
        ([1, 2, 0, 4], [2, -1, 4, 5], 60, None, 2),
        ([1, 2, 3, 4], [7, 7, 7, 7], 60, [2], 3),
        ([1, 2, 3, 4], [7, 7, 7, 7], 60, [99], 4),
        ([1, 2, 3, 4], [2, 7, 7, 7], 60, [-1], 2),
    ],
)
def test_drafts_stand_up_to_one_that_differs_or_ends_the_answer(kernels, row, drawn, last_position, imposed, kept):
    stored = [max(token, 0) for token in drawn[:kept]]
    for each in kernels, TWINS:
        counts, out, seen, sequences = accept(each, [row], [drawn], [last_position], imposed)
        assert (counts, out) == ([kept], [drawn[:kept] + [REJECTED] * (len(row) - kept)])
        assert sequences.history[0, 3 : 4 + kept].tolist() == [row[0], *stored]
        assert sequences.lengths.tolist() == sequences.newest.tolist() == [3 + kept, 0]
        assert seen[0].tolist() == [2 * stored.count(token) for token in range(VOCABULARY)]


@pytest.mark.parametrize("width", [1, 5, 13])
def test_the_kernel_accepts_what_its_twin_does(kernels, width):
    tokens = torch.randint(VOCABULARY, (12, width + 1))
    drawn = torch.where(torch.rand(12, width) < 0.9, tokens[:, 1:], -1)
    arguments = tokens[:, :-1].tolist(), drawn.tolist(), torch.randint(8, 30, (12,)).tolist()
    (*found, seen, sequences), (*expected, own_seen, own) = (accept(each, *arguments) for each in (kernels, TWINS))
    assert found == expected
    assert torch.equal(seen, own_seen)
    assert all(map(torch.equal, vars(sequences).values(), vars(own).values()))


@pytest.mark.parametrize("tokens", [None, [7, -1, 8]])
def test_extending_leaves_the_spare_slot_empty_and_stores_no_failure(kernels, tokens):
    before = Sequences(integers([[1] * 5] * 4), integers([9] * 4), integers([9] * 4))
    for each in kernels, TWINS:
        own = clone(before)
        each.extend(own.lengths, own.history, integers([2, 0, 3]), integers([3, 0, 1]), tokens and integers(tokens))
        assert own.lengths.tolist() == [1, 9, 4, 0]
        assert own.history[:3].tolist() == ([[1, 0, 1, 1, 1], [1] * 5, [1, 1, 1, 1, 7]] if tokens else [[1] * 5] * 3)


@pytest.mark.parametrize("counts", [[1, 1], [5, 2]])
def test_a_slot_keeps_the_streams_of_its_last_token_that_stands(kernels, counts):
    width = max(counts)
    streams, before = (randn(rows, CONFIG.streams, CONFIG.hidden) for rows in (2 * width, 3))
    for each in kernels, TWINS:
        each.keep_streams(last := before.clone(), streams, integers([2, 0]), integers(counts))
        assert torch.equal(last, torch.stack((streams[width + counts[1] - 1], before[1], streams[counts[0] - 1])))
