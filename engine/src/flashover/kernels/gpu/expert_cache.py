"""Finds the experts that a layer lacks and brings them to the card, without the host."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.batch import Batch
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin
from flashover.kernels.gpu.fetch import POLLS_A_SECOND
from flashover.kernels.gpu.sizes import cdiv
from flashover.kernels.operands import Routing
from flashover.offload.directory import LASTING, RECENT, UNUSED, WAYS, Directory
from flashover.offload.expert_files import ExpertFiles
from flashover.spec.formats import RECORD_UNIT
from flashover.wire import experts as words

_RECENT, _LASTING, _UNUSED, _WAYS = constexpr(RECENT), constexpr(LASTING), constexpr(UNUSED), constexpr(WAYS)
_ASKED, _LAYER, _ANSWERED = constexpr(words.ASKED), constexpr(words.LAYER), constexpr(words.ANSWERED)
_PULSE, _STOPPED, _WANTED = constexpr(words.PULSE), constexpr(words.STOPPED), constexpr(words.WANTED)
_UNIT_WORDS = constexpr(RECORD_UNIT // 8)
_PAIRS, _SEEKERS = constexpr(256), constexpr(16)  # choices that are counted, and misses that seek a berth, at a time
_MOVES = 512  # that one program looks through
# Together these keep 512 KiB in flight, several times what keeps a link busy. More would crowd the products out.
_MOVERS, _WORDS_AT_ONCE = 32, 2048


@triton.jit
def _worth(recent: Ptr, lasting: Ptr, costs: Ptr, experts: Val) -> Val:
    return (tl.load(recent + experts) + tl.load(lasting + experts) + _UNUSED) * tl.load(costs + experts)


@triton.jit(do_not_specialize=["first", "first_held", "held", "tokens", "spare", "size", "counted"])
def _admit(
    CARD: constexpr, experts: Ptr, slots: Ptr, places: Ptr, homes: Ptr, recent: Ptr, lasting: Ptr, costs: Ptr,
    berths: Ptr, owners: Ptr, fitting: Ptr, hand: Ptr, sources: Ptr, targets: Ptr, seekers: Ptr, counts: Ptr,
    first: Val, first_held: Val, held: Val, tokens: Val, spare: Val, size: Val, counted: Val, ACTIVE: constexpr,
    LANES: constexpr,
) -> None:  # fmt: skip
    """One program. The missing experts look at different sets of berths, so many can choose at once."""
    lane = tl.arange(0, LANES)
    own = first + lane
    # The kernel before this one writes none of this, so it is read while that one still runs.
    place, home, turn = tl.load(places + own), tl.load(homes + own), tl.load(hand)
    lately, long_run = _RECENT * tl.load(recent + own), _LASTING * tl.load(lasting + own)
    uses = tl.zeros((LANES,), tl.int32)
    for start in range(0, tokens * ACTIVE, _PAIRS):
        pair = start + tl.arange(0, _PAIRS)
        real = pair < tokens * ACTIVE
        chosen = tl.load(experts + pair, real, 0) - first_held
        live = (tl.load(slots + pair // ACTIVE, real, spare) != spare) & (chosen >= 0) & (chosen < held)
        uses += tl.histogram(tl.where(live, chosen, 0), LANES, live)
    begin(CARD)
    share = uses.to(tl.float32) / tokens
    lately, long_run = lately + (1 - _RECENT) * share, long_run + (1 - _LASTING) * share
    tl.store(recent + own, lately)
    tl.store(lasting + own, long_run)
    missing = (uses > 0) & (place == home)
    place = tl.where(uses > 0, place, 0)
    tl.store(sources + lane, place)
    tl.store(targets + lane, place)
    order = tl.where(missing, tl.cumsum(missing.to(tl.int32), 0) - 1, -1)
    tl.store(seekers + order, lane.to(tl.int64), missing)
    misses, sets = tl.max(order) + 1, tl.cdiv(size, _WAYS)
    way = tl.arange(0, _WAYS)[None, :]
    for start in range(0, tl.minimum(misses, sets), _SEEKERS):
        seeker = start + tl.arange(0, _SEEKERS)[:, None]
        berth = ((turn % sets).to(tl.int32) + seeker) % sets + way * sets
        seen = (seeker < tl.minimum(misses, sets)) & (berth < size)
        if fitting is not None:
            berth = tl.load(fitting + berth, seen, 0)
        owner, spot = tl.load(owners + berth, seen, 0), tl.load(berths + berth, seen, 0)
        tl.debug_barrier()  # what was stored above is now read by other threads
        its_lane = tl.load(seekers + seeker + 0 * way, seen, 0)
        worth, bar = _worth(recent, lasting, costs, owner), _worth(recent, lasting, costs, first + its_lane)
        old_home, sibling = tl.load(homes + owner), (owner >= first) & (owner < first + LANES)
        fit = seen & (tl.load(sources + owner - first, sibling, 0) == 0) & (worth < bar)
        worth = tl.where(fit, worth, float("inf"))
        least = fit & (worth == tl.min(worth, 1, keep_dims=True))
        taken = way == tl.min(tl.where(least, way, _WAYS), 1, keep_dims=True)
        tl.store(places + owner, old_home, taken)
        tl.store(places + first + its_lane, spot, taken)
        tl.store(targets + its_lane, spot, taken)
        tl.store(owners + berth, first + its_lane, taken)
    tl.store(hand, turn + misses)
    if counted != 0:
        which = tl.arange(0, 4)
        added = tl.where(which == 0, tl.sum(uses), tl.where(which == 1, tl.sum(tl.where(missing, uses, 0)), misses))
        tl.atomic_add(counts + which, added.to(tl.int64), which < 3, sem="relaxed")


@triton.jit(do_not_specialize=["layer", "experts", "held", "patience"])
def _await(
    CARD: constexpr, bounds: Ptr, ticket: Ptr, health: Ptr, sources: Ptr, layer: Val, experts: Val, held: Val,
    patience: Val, LANES: constexpr,
) -> None:  # fmt: skip
    """The last `experts` of the `held` live in the files. `fetch.py` says what orders the host's words."""
    begin(CARD)
    lane = tl.arange(0, LANES)
    source = tl.load(sources + lane)
    wanted = (source >= tl.load(bounds + 1)) & (source < tl.load(bounds + 2))
    if tl.sum(wanted.to(tl.int32)) > 0:
        header = tl.load(bounds).to(tl.pointer_type(tl.int64))
        filed = (lane >= held - experts) & (lane < held)
        tl.store(header + _WANTED + lane - (held - experts), wanted.to(tl.int64), filed, cache_modifier=".wt")
        tl.store(header + _LAYER, layer.to(tl.int64), cache_modifier=".wt")
        tl.debug_barrier()
        asked = tl.atomic_add(ticket, 1, sem="acq_rel", scope="sys") + 1
        tl.store(header + _ASKED, asked, cache_modifier=".wt")
        tl.atomic_add(ticket, 0, sem="release", scope="sys")
        answer, beat, left = asked - 1, tl.full((), 0, tl.int64), patience
        while (answer != asked) & (left > 0):
            answer = tl.load(header + _ANSWERED, volatile=True)
            latest, stop = tl.load(header + _PULSE, volatile=True), tl.load(header + _STOPPED, volatile=True)
            left = tl.where(stop != 0, 0, tl.where(latest != beat, patience, left - 1))
            beat = latest
        if answer != asked:
            tl.store(health, float("nan"))
            tl.store(header + _STOPPED, 1, cache_modifier=".wt")
        tl.atomic_add(ticket, 0, sem="acq_rel", scope="sys")


@triton.jit(do_not_specialize=["count"])
def _move(
    CARD: constexpr, origin: Ptr, sources: Ptr, targets: Ptr, count: Val, WORDS: constexpr, MOVES: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """Every program takes its blocks of every record, so that one record alone fills the link."""
    begin(CARD)
    words = origin.to(tl.pointer_type(tl.int64))
    move = tl.program_id(1) * MOVES + tl.arange(0, MOVES)
    left = tl.where(tl.load(sources + move, move < count, 0) != tl.load(targets + move, move < count, 0), move, count)
    at = tl.min(left)
    while at < count:
        source, target = words + tl.load(sources + at) * _UNIT_WORDS, words + tl.load(targets + at) * _UNIT_WORDS
        # Records start with different programs, since few programs have a block of a record's end.
        for start in range((tl.program_id(0) + at) % tl.num_programs(0) * BLOCK, WORDS, tl.num_programs(0) * BLOCK):
            word = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            tl.store(target + word, tl.load(source + word, word < WORDS, cache_modifier=".cg"), word < WORDS)
        left = tl.where(left == at, count, left)
        at = tl.min(left)


def admit_experts(card: Card, directory: Directory, layer: int, routing: Routing, batch: Batch) -> None:
    """The routing must be older than the kernel before this one."""
    (tokens, active), held = routing.experts.shape, directory.held
    fitting = directory.fitting(layer)
    card.launch(
        _admit, (1,), routing.experts, batch.slots, directory.places, directory.homes, directory.recent,
        directory.lasting, directory.costs, directory.berths, directory.owners,
        fitting if len(directory.by_size) > 1 else None, directory.hand, directory.sources, directory.targets,
        directory.seekers, directory.counts, layer * directory.lanes, held.start, len(held), tokens, batch.spare,
        len(fitting), int(batch.decoding), active, directory.lanes, warps=8,
    )  # fmt: skip


def await_records(card: Card, files: ExpertFiles, layer: int, sources: Tensor) -> None:
    """One warp, so that all threads read the same words and leave the loop together."""
    card.launch(
        _await, (1,), files.bounds, files.ticket, files.health, sources, layer, len(files.experts), files.held,
        int(files.patience * POLLS_A_SECOND), len(sources), warps=1,
    )  # fmt: skip


def move_records(card: Card, origin: Tensor, sources: Tensor, targets: Tensor) -> None:
    size = len(origin) // 8
    grid = min(_MOVERS, cdiv(size, _WORDS_AT_ONCE)), cdiv(len(sources), _MOVES)
    card.launch(_move, grid, origin, sources, targets, len(sources), size, _MOVES, _WORDS_AT_ONCE, warps=8)
