"""Sampling without a sort: the filters become one cutoff, and the draw is the largest logit plus Gumbel noise.

The vocabulary is cut into groups. The k likeliest tokens lie in the groups with the k highest maxima, so the search
for the cutoff reads only those. A usual top-k leaves so few tokens that each can be compared with all the others.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin, ordered_bits
from flashover.kernels.gpu.sizes import cdiv
from flashover.kernels.operands import SamplingState, Sequences
from flashover.kernels.twins import sampling as twin

_GROUP, _GROUPS_AT_ONCE = constexpr(128), constexpr(32)
_FEW = constexpr(128)  # logits that are compared in pairs
_STRIDE, _FIRST_MIX, _SECOND_MIX = map(constexpr, (twin.STRIDE, twin.FIRST_MIX, twin.SECOND_MIX))
_LARGEST = constexpr(3.4028234663852886e38)


@triton.jit(do_not_specialize=["history_width"])
def _penalise(
    CARD: constexpr, logits: Ptr, slots: Ptr, positions: Ptr, knobs: Ptr, seen: Ptr, bias: Ptr, allowed: Ptr,
    history: Ptr, lengths: Ptr, penalised: Ptr, maxima: Ptr, history_width: Val, V: constexpr, GROUPS: constexpr,
    MASKS: constexpr,
) -> None:  # fmt: skip
    """A logit that is not finite makes its group's maximum infinite, which marks the row as failed."""
    begin(CARD)
    row = tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    group = tl.program_id(0) * _GROUPS_AT_ONCE + tl.arange(0, _GROUPS_AT_ONCE)
    token = group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    raw, times = tl.load(logits + row * V + token, token < V, 0.0), tl.load(seen + slot * V + token, token < V, 0)
    before = 0
    if history is not None:
        length = tl.load(lengths + slot)
        before = tl.load(positions + row) - length
        for place in range(before):
            times += tl.where(token == tl.load(history + slot * history_width + length + 1 + place), 2, 0)
    presence, frequency, repetition = (
        tl.load(knobs + 7 * slot + 4),
        tl.load(knobs + 7 * slot + 5),
        tl.load(knobs + 7 * slot + 6),
    )
    z = raw + tl.load(bias + slot * V + token, token < V, 0.0)
    z = tl.where(times > 0, tl.where(z > 0, z / repetition, z * repetition), z)
    z = tl.clamp(z - tl.where(times > 1, presence, 0.0) - frequency * (times >> 1), -_LARGEST, _LARGEST)
    if allowed is not None:
        words = tl.load(allowed + (slot * MASKS + before) * ((V + 31) // 32) + (token >> 5), token < V, 0)
        z = tl.where(words >> (token & 31) & 1 != 0, z, -float("inf"))
    z = tl.where(token < V, tl.where(tl.abs(raw) <= _LARGEST, z, float("inf")), -float("inf"))
    tl.store(penalised + row * GROUPS * _GROUP + token, z)
    tl.store(maxima + row * GROUPS + group, tl.max(z, 1))


@triton.jit
def _from_ordered(bits: Val) -> Val:
    return ordered_bits(bits.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _load_live(penalised: Ptr, live: Ptr, start: Val, count: Val) -> Val:
    entry = start + tl.arange(0, _GROUPS_AT_ONCE)[:, None]
    tokens = tl.load(live + entry, entry < count, 0) * _GROUP + tl.arange(0, _GROUP)[None, :]
    return tl.load(penalised + tokens, entry < count, -float("inf"))


@triton.jit
def _weight_from(
    cut: Val, penalised: Ptr, live: Ptr, count: Val, peak: Val, temperature: Val, MASS: constexpr
) -> tuple[Val, Val, Val]:
    """The number, or the probability mass, of the live groups' tokens at or above `cut`.

    With it come two tiles, which hold the lowest logit among those tokens and the highest among the others.
    """
    total = tl.zeros((_GROUPS_AT_ONCE, _GROUP), tl.float32)
    kept, dropped = total + float("inf"), total - float("inf")
    for start in range(0, count, _GROUPS_AT_ONCE):
        z = _load_live(penalised, live, start, count)
        total += tl.where(z >= cut, tl.exp((z - peak) / temperature) if MASS else 1.0, 0.0)
        kept, dropped = (
            tl.where(z >= cut, tl.minimum(kept, z), kept),
            tl.where(z < cut, tl.maximum(dropped, z), dropped),
        )
    return tl.sum(total), kept, dropped


@triton.jit
def _highest_cut(
    low: Val, wanted: Val, penalised: Ptr, live: Ptr, count: Val, peak: Val, temperature: Val, MASS: constexpr
) -> Val:
    """The highest cut, from `low` up to the peak, that keeps the wanted weight.

    Each bound moves on to the nearest logit, so the turns follow the number of tokens and not the 32 bits of a logit.
    """
    below, above = ordered_bits(low).to(tl.int64), ordered_bits(peak).to(tl.int64)
    while below < above:
        middle = below + above + 1 >> 1
        weight, kept, dropped = _weight_from(_from_ordered(middle), penalised, live, count, peak, temperature, MASS)
        if weight >= wanted:
            below = tl.minimum(tl.maximum(ordered_bits(tl.min(kept)).to(tl.int64), middle), above)
        else:
            above = tl.minimum(ordered_bits(tl.max(dropped)).to(tl.int64), middle - 1)
    return _from_ordered(below)


@triton.jit
def _list_live(live: Ptr, highest: Val, cut: Val) -> Val:
    """List the groups that have a token at or above the cut, and return their number."""
    alive = (highest >= cut).to(tl.int32)
    tl.debug_barrier()
    tl.store(live + tl.cumsum(alive, 0) - 1, tl.arange(0, highest.shape[0]), alive > 0)
    tl.debug_barrier()
    return tl.sum(alive)


@triton.jit
def _highest_of_few(low: Val, wanted: Val, z: Val, weights: Val) -> Val:
    """As `_highest_cut`, for logits that are at hand, with no search."""
    above = tl.sum(tl.where(z[:, None] >= z[None, :], weights[:, None], 0.0), 0)
    return tl.max(tl.where((above >= wanted) & (z > low), z, low))


@triton.jit
def _bound_for(top_k: Val, highest: Val, low: Val, peak: Val) -> Val:
    """Return a cut that at least `top_k` groups reach, and usually not many more."""
    hands: constexpr = min(_FEW, highest.shape[0])
    if 2 * top_k <= hands:
        best = tl.max(tl.reshape(highest, (highest.shape[0] // hands, hands)), 0)
        cut = _highest_of_few(low, top_k, best, tl.full((hands,), 1.0, tl.float32))
    else:
        below, above = ordered_bits(low).to(tl.int64), ordered_bits(peak).to(tl.int64)
        while below < above:
            middle = below + above + 1 >> 1
            reached = tl.sum((highest >= _from_ordered(middle)).to(tl.float32))
            below = tl.where(reached >= top_k, middle, below)
            above = tl.where(reached >= top_k, tl.where(2 * reached > 3 * top_k, above, middle), middle - 1)
        cut = _from_ordered(below)
    return cut


@triton.jit
def _list_few(few: Ptr, cut: Val, penalised: Ptr, live: Ptr, count: Val) -> Val:
    """List the logits at or above the cut, as far as there is room, and return their number."""
    found = 0
    for start in range(0, count, _GROUPS_AT_ONCE):
        z = tl.reshape(_load_live(penalised, live, start, count), (_GROUPS_AT_ONCE * _GROUP,))
        kept = (z >= cut).to(tl.int32)
        place = found + tl.cumsum(kept, 0) - 1
        tl.store(few + place, z, (kept > 0) & (place < _FEW))
        found += tl.sum(kept)
    tl.debug_barrier()
    return found


@triton.jit
def _find_cutoff(
    CARD: constexpr, slots: Ptr, knobs: Ptr, penalised: Ptr, maxima: Ptr, live: Ptr, few: Ptr, bounds: Ptr,
    V: constexpr, GROUPS: constexpr,
) -> None:  # fmt: skip
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(GROUPS))
    knobs, penalised, live = knobs + 7 * tl.load(slots + row), penalised + row * GROUPS * _GROUP, live + row * GROUPS
    temperature, top_k, top_p = tl.load(knobs), tl.load(knobs + 1), tl.load(knobs + 2)
    begin(CARD)
    highest = tl.load(maxima + row * GROUPS + group, group < GROUPS, -float("inf"))
    peak, cut = tl.max(highest), tl.full((), -_LARGEST, tl.float32)
    by_count = (top_k > 0) & (top_k < V)
    if (temperature > 0) & (by_count | (top_p < 1)):
        if by_count:
            cut = _bound_for(top_k, highest, cut, peak)
        count, found = _list_live(live, highest, cut), _FEW + 1
        if by_count & (count <= _FEW):
            found = _list_few(few + row * _FEW, cut, penalised, live, count)
        if found <= _FEW:
            place = tl.arange(0, _FEW)
            z = tl.load(few + row * _FEW + place, place < found, -float("inf"))
            cut = _highest_of_few(cut, top_k, z, tl.full((_FEW,), 1.0, tl.float32))
            if top_p < 1:
                masses = tl.where(z >= cut, tl.exp((z - peak) / temperature), 0.0)
                cut = _highest_of_few(cut, top_p * tl.sum(masses), z, masses)
        else:
            if by_count:
                cut = _highest_cut(cut, top_k, penalised, live, count, peak, temperature, False)
            if top_p < 1:
                mass = _weight_from(cut, penalised, live, count, peak, temperature, True)[0]
                if not by_count:  # tokens this unlikely hold, all together, under half of the mass that top-p drops
                    cut = tl.maximum(cut, peak + temperature * tl.log((1 - top_p) * mass / (2 * V)))
                    count = _list_live(live, highest, cut)
                cut = _highest_cut(cut, top_p * mass, penalised, live, count, peak, temperature, True)
    tl.store(bounds + 2 * row, peak)
    tl.store(bounds + 2 * row + 1, cut)


@triton.jit
def _shift(x: Val, BITS: constexpr) -> Val:
    return (x.to(tl.uint64, bitcast=True) >> BITS).to(tl.int64, bitcast=True)


@triton.jit
def _scramble(x: Val) -> Val:
    x = (x ^ _shift(x, 30)) * _FIRST_MIX
    x = (x ^ _shift(x, 27)) * _SECOND_MIX
    return x ^ _shift(x, 31)


@triton.jit
def _draw(
    CARD: constexpr, slots: Ptr, positions: Ptr, knobs: Ptr, seeds: Ptr, penalised: Ptr, bounds: Ptr, scores: Ptr,
    winners: Ptr, GROUPS: constexpr,
) -> None:  # fmt: skip
    begin(CARD)
    row, size = tl.program_id(1).to(tl.int64), _GROUPS_AT_ONCE * _GROUP
    slot, token = tl.load(slots + row), tl.program_id(0) * size + tl.arange(0, _GROUPS_AT_ONCE * _GROUP)
    z, temperature = tl.load(penalised + row * GROUPS * _GROUP + token), tl.load(knobs + 7 * slot)
    peak, cut = tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1)
    if tl.max(z) < cut:  # as for most tiles under a top-k, and the noise takes most of the time
        z = tl.full(z.shape, -float("inf"), tl.float32)
    elif temperature > 0:
        scaled = (z - peak) / temperature
        kept = (z >= cut) & (scaled >= tl.log(tl.load(knobs + 7 * slot + 3)))
        key = _scramble(_scramble(tl.load(seeds + slot)) + tl.load(positions + row).to(tl.int64) * _STRIDE)
        bits = _scramble(key + token.to(tl.int64) * _STRIDE)
        f = tl.minimum((_shift(bits, 1).to(tl.float32) + 0.5) * 2.0**-63, 1 - 2.0**-24)
        waiting = tl.where(f < 0.01, f * (1 + f * (0.5 + f / 3)), -tl.log(1 - f))
        z = tl.where(kept, scaled - tl.log(waiting), -float("inf"))
    best, which = tl.max(z, 0, return_indices=True)
    tl.store(scores + row * tl.num_programs(0) + tl.program_id(0), best)
    tl.store(winners + row * tl.num_programs(0) + tl.program_id(0), tl.program_id(0) * size + which)


@triton.jit
def _decide(
    CARD: constexpr, slots: Ptr, seen: Ptr, bounds: Ptr, scores: Ptr, winners: Ptr, tokens: Ptr, V: constexpr,
    TILES: constexpr,
) -> None:  # fmt: skip
    begin(CARD)
    row, tile = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TILES))
    finite = tl.load(bounds + 2 * row) <= _LARGEST
    best = tl.argmax(tl.load(scores + row * TILES + tile, tile < TILES, -float("inf")), 0)
    token = tl.load(winners + row * TILES + best, finite, -1)
    tl.store(tokens + row, token)
    if seen is not None:
        tl.atomic_add(seen + tl.load(slots + row).to(tl.int64) * V + token, 2, finite, sem="relaxed")


def find_bounds(card: Card, slots: Tensor, knobs: Tensor, penalised: Tensor, maxima: Tensor, vocabulary: int) -> Tensor:
    """Return each row's highest logit, and the lowest that top-k and top-p keep."""
    rows, groups = maxima.shape
    live, few, bounds = slots.new_empty(rows, groups), maxima.new_empty(rows, _FEW.value), maxima.new_empty(rows, 2)
    card.launch(_find_cutoff, (rows,), slots, knobs, penalised, maxima, live, few, bounds, vocabulary, groups, warps=8)
    return bounds


def sample(
    card: Card, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState,
    drafted: Sequences | None = None,
) -> Tensor:  # fmt: skip
    rows, vocabulary = logits.shape
    tiles = cdiv(vocabulary, _GROUPS_AT_ONCE.value * _GROUP.value)
    groups = tiles * _GROUPS_AT_ONCE.value
    penalised, maxima, scores = (logits.new_empty(rows, n) for n in (groups * _GROUP.value, groups, tiles))
    winners, tokens, knobs = slots.new_empty(rows, tiles), slots.new_empty(rows), state.knobs
    history, lengths = (drafted.history, drafted.lengths) if drafted else (None, None)
    history_width, masks = (0 if x is None else x.shape[1] for x in (history, state.allowed))
    card.launch(
        _penalise, (tiles, rows), logits, slots, positions, knobs, state.seen, state.bias, state.allowed, history,
        lengths, penalised, maxima, history_width, vocabulary, groups, masks, warps=8,
    )  # fmt: skip
    bounds = find_bounds(card, slots, knobs, penalised, maxima, vocabulary)
    card.launch(
        _draw, (tiles, rows), slots, positions, knobs, state.seeds, penalised, bounds, scores, winners, groups, warps=16
    )
    counted = None if drafted else state.seen
    card.launch(_decide, (rows,), slots, counted, bounds, scores, winners, tokens, vocabulary, tiles, warps=1)
    return tokens
