"""A call of each kernel that needs no other process, for one shape of step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashover.checkpoint.synthetic import FORMATS
from flashover.kernels import operands
from flashover.kernels.batch import CHUNK
from flashover.kernels.coarse import Coarse
from flashover.kernels.int8 import Int8, Matrix
from flashover.kernels.kernel_set import Kernels
from flashover.model.rotary import rotary_of
from flashover.offload.table import HostTable
from flashover.plan import sizes
from flashover.plan.depth import DEFAULT_DRAFTS, most_drafts
from flashover.selftest.inputs import clone, make_batch
from flashover.spec.blocks import GGUF_TYPES
from flashover.spec.config import ModelConfig
from flashover.spec.dense import GROUP, form_of
from flashover.spec.formats import ExpertFormats, Format, TableShape
from flashover.weights.packed import Packed
from flashover.weights.random_codes import random_packed
from flashover.weights.stepped import Stepped

_TWINS = Kernels()
_BLOCK_TYPES = [name for name in GGUF_TYPES if name != "NVFP4"]  # whose experts are repacked as ModelOpt's
_EXPERTS = 24  # of a layer's, which would not fit beside their twins' copies on a small card
_DRAFTS = most_drafts(DEFAULT_DRAFTS)

Call = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    """`bind` gives a set of kernels its own copy of whatever the call changes, and `read` picks what to compare."""

    name: str
    bind: Callable[[Kernels], Call]
    moved: int = 0  # bytes of weights and state, for a kernel whose speed they decide
    read: Callable[[Any], Any] = lambda result: result
    exact: bool = False


class Cases:
    def __init__(
        self, config: ModelConfig, device: torch.device, dtype: torch.dtype, rows: int, count: int, verifying: bool
    ) -> None:
        self._config, self._device, self._dtype, self._tokens = config, device, dtype, rows * count
        runs = [(2 * config.attention.budget + 7 * row + 1, count) for row in range(rows)]
        self._batch, self._capacity = make_batch(runs, config, device, 1 if verifying else CHUNK)

    def __iter__(self) -> Iterator[Case]:
        for family in self._dense, self._deltanet, self._attention, self._experts, self._ple, self._sampling:
            yield from family()
        if self._batch.decoding:
            yield from self._sequences()

    def _random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, device=self._device) * scale

    def _input(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self._random(*shape, scale=scale).to(self._dtype)

    def _norm(self, *shape: int) -> Tensor:
        return 1 + self._random(*shape, scale=0.3)

    def _stepped(self, rows: int, columns: int) -> Iterator[tuple[str, Stepped]]:
        """Yield a matrix in each form."""
        generator = torch.Generator(self._device).manual_seed(0)
        for format in *map(Format.of_blocks, ("Q8_0", "MXFP4", "Q5_1")), Format("fp8", (1, GROUP)):
            if (form := form_of(format)) and columns % GROUP == 0:
                packed = random_packed(format, (1, rows, columns), generator)
                yield format.name or format.kind, Stepped.of(packed, form, (rows, columns), self._dtype)

    def _dense(self) -> Iterator[Case]:
        config, tokens, dtype = self._config, self._tokens, self._dtype
        count, hidden, rank, delta = config.streams, config.hidden, config.stream_rank, config.deltanet
        x, weight = self._input(tokens, hidden), self._input(delta.channels + delta.values, hidden, scale=0.1)
        yield Case("linear", lambda each: partial(each.linear, x, weight), weight.nbytes)
        y, output = self._input(tokens, delta.values), self._input(hidden, delta.values, scale=0.1)
        yield Case("linear_parts", lambda each: partial(each.linear_parts, y, output), output.nbytes, _sum)
        rounded, wanted = Int8.of(weight), self._random(tokens, len(weight)) > 2.5
        yield Case("linear, int8", lambda each: partial(each.linear, x, rounded), rounded.nbytes)
        for name, stepped in self._stepped(len(weight), hidden):
            joined = Stepped.join([stepped, weight[:8]])
            yield Case(
                f"linear, {name}", partial(lambda own, each: partial(each.linear, x, own), joined), joined.nbytes
            )
        yield Case(
            "linear_where",
            lambda each: _changing(self._random(*wanted.shape), partial(each.linear_where, x, weight, wanted)),
            read=lambda out: out * wanted,
        )
        if self._batch.decoding:
            coarse, rough = Coarse.of(weight), self._random(*wanted.shape, scale=1e-3)
            yield Case(
                "linear_coarse", lambda each: partial(each.linear_coarse, x, coarse, rough.clone()), coarse.nbytes
            )
            yield Case("rescore", lambda each: _changing(rough.clone(), lambda own: each.rescore(own, x, weight)))

        streams, norm = self._random(tokens, count, hidden, scale=1e5), self._norm(count, hidden)  # beyond float16
        update = operands.BlockOutput(self._random(tokens, count), self._random(3, tokens, hidden, scale=1e5))
        yield Case("inject", lambda each: _changing(streams.clone(), lambda own: each.inject(own, update)))
        yield Case(
            "inject_and_norm", lambda each: partial(each.inject_and_norm, streams.clone(), update, norm, 1e-6, dtype)
        )
        normed, up = self._input(tokens, count, hidden), self._input(count * hidden, rank, scale=rank**-0.5)
        lowered = self._random(2, tokens, rank + count, scale=4)

        def mix(up: Matrix, each: Kernels) -> Call:
            return partial(each.mix_streams, normed, lowered, up)

        ups: dict[str, Matrix] = {"": up, ", int8": Int8.of(up)}
        ups |= {f", {name}": own for name, own in self._stepped(count * hidden, rank)}
        for name, own in ups.items():
            yield Case(f"mix_streams{name}", partial(mix, own), own.nbytes)

        def read(weights: operands.StreamWeights, each: Kernels) -> Call:
            own = streams.clone()
            return lambda: (*each.read_token(own, update, weights), own)

        down = self._input(rank + count, count * hidden, scale=hidden**-0.5)
        downs: dict[str, Matrix] = {"": down, ", int8": Int8.of(down)}
        downs |= {f", {name}": Stepped.join([own, down[rank:]]) for name, own in self._stepped(rank, count * hidden)}
        for name, own in ups.items() if tokens == 1 else ():
            weights = operands.StreamWeights(1e-6, norm, downs.get(name, down), own)
            yield Case(f"read_token{name}", partial(read, weights), 2 * own.nbytes)

    def _deltanet(self) -> Iterator[Case]:
        config, batch, slots = self._config.deltanet, self._batch, self._capacity.slots
        heads, rate = config.value_heads, torch.logspace(-3, 1, config.value_heads, device=self._device)
        taps = self._random(config.taps, config.channels, scale=0.5)
        weights = operands.DeltaNetWeights(
            config, 1e-6, taps, rate, self._random(heads), self._norm(config.value_width)
        )
        state = operands.DeltaNetState(
            self._input(slots, sizes.ring_length(config.taps - 1, _DRAFTS), config.channels),
            self._random(slots, heads, config.key_width, config.value_width, scale=0.1),
        )
        projected, size = (
            self._input(self._tokens, config.channels + config.values + 2 * heads),
            state.memory[1:].nbytes,
        )

        def advance(each: Kernels) -> Call:
            own = clone(state)
            return lambda: (each.deltanet(projected, weights, own, batch), own.memory)

        def try_and_keep(each: Kernels) -> Call:
            own, corrections = clone(state), self._random(slots, _DRAFTS + 1, heads, sizes.correction_width(config))
            rows, updates = batch.slots[batch.before == 0], operands.RoundUpdates.of([own.memory], [corrections])
            kept = 1 + rows % (self._tokens // len(rows))

            def call() -> tuple[Tensor, Tensor]:
                out = each.try_deltanet(projected, weights, own, corrections, batch)
                each.keep_deltanet(updates, rows, kept)
                return out, own.memory

            return call

        if batch.verifying:
            yield Case("try_deltanet, keep_deltanet", try_and_keep, 3 * size)
        else:
            yield Case("deltanet", advance, 2 * size)

    def _attention(self) -> Iterator[Case]:
        config, batch, capacity, tokens = self._config.attention, self._batch, self._capacity, self._tokens
        held, width, index = capacity.pages * capacity.page_size, config.width, config.index_width
        weights = operands.AttentionWeights(config, 1e-6, *self._norm(2, width), *self._norm(2, index))
        keys, values = self._input(2, held, config.key_heads, width)
        state = operands.AttentionState(
            keys,
            values,
            self._input(held // config.block, index).round(),  # whole numbers give exact scores, in any order of sums
            self._input(capacity.slots, sizes.ring_length(config.block - 1, _DRAFTS), index),
        )
        projected = self._input(
            tokens, 2 * (config.heads + config.key_heads) * width + (config.index_heads + 1) * index
        )

        def store(each: Kernels) -> Call:
            own = clone(state)
            return lambda: (
                *each.store_keys(projected, weights, own, batch),
                own.keys,
                own.values,
                own.blocks,
                own.ring,
            )

        yield Case("store_keys", store)
        lengths = batch.slots.new_full((capacity.slots,), self._config.positions - tokens)
        placing = lengths, batch.slots, batch.before, 1, rotary_of(config, self._device), None
        yield Case("place_tokens", lambda each: partial(each.place_tokens, *placing))
        search = self._input(tokens, config.index_heads, index).round(), state, config, batch
        yield Case(
            "choose_blocks", lambda each: partial(each.choose_blocks, *search), read=lambda x: x[:, :-1], exact=True
        )
        queries, visible = self._input(tokens, config.heads, width), _TWINS.choose_blocks(*search)

        def attend(state: operands.AttentionState, each: Kernels) -> Call:
            return partial(each.attend, queries, projected, visible, state, config, batch)

        rounded = replace(state, keys=Int8.of(keys), values=Int8.of(values))
        for name, own in ("attend", state), ("attend, int8", rounded):
            yield Case(name, partial(attend, own), 2 * len(batch.rows) * config.budget * own.keys[0].nbytes)

    def _experts(self) -> Iterator[Case]:
        model, tokens, dtype = self._config, self._tokens, self._dtype

        def route(each: Kernels, logits: Tensor, count: int) -> operands.Routing:
            counts = torch.zeros(count, dtype=torch.int32, device=self._device)
            return each.route(logits, replace(model.experts, count=count), counts, dtype)

        others, count = 2 * model.experts.shared_width + 1, min(_EXPERTS, model.experts.count)
        logits, few = self._random(1, tokens, model.experts.count + others), self._random(1, tokens, count + others)
        yield Case(
            "route",
            lambda each: partial(route, each, logits, model.experts.count),
            read=lambda routing: (routing.experts, routing.weights, routing.shared),
        )
        x, used = self._input(tokens, model.hidden), int((route(_TWINS, few, count).counts > 0).sum())
        generator, width = torch.Generator(self._device).manual_seed(0), model.experts.width

        def run(stacks: list[Packed], each: Kernels) -> Call:
            routing = route(each, few, count)
            gate_up, down = (each.arrange_experts(stack, dtype) for stack in stacks)
            out = x.new_empty(model.experts.active, *x.shape, dtype=torch.promote_types(dtype, torch.bfloat16))
            return _changing(out, lambda out: each.run_experts(x, routing, range(count), gate_up, down, out))

        # Every type of block is tried with one token. With more, which take other tiles, one of each family is.
        blocks = {name: Format.of_blocks(name) for name in (_BLOCK_TYPES if tokens == 1 else ("Q4_K", "IQ3_S", "Q8_0"))}
        for name, form in (FORMATS | blocks | {"int8": Format.of_blocks("int8 with zeros", 32)}).items():
            if form.kind == "blocks" and model.hidden % form.block[1]:
                continue
            down = Format.of_blocks("IQ4_NL") if form.kind == "blocks" and width % form.block[1] else form
            shapes = (form, (2 * count, width, model.hidden)), (down, (count, model.hidden, width))
            stacks = [random_packed(own, shape, generator) for own, shape in shapes]
            size = used * sizes.expert_bytes(model, ExpertFormats(form, down), dtype.itemsize)
            yield Case(f"run_experts, {name}", partial(run, stacks), size, _sum)

    def _ple(self) -> Iterator[Case]:
        model, config, batch, dtype = self._config, self._config.ple, self._batch, self._dtype

        def table(shape: TableShape) -> HostTable:
            made = HostTable(shape, self._device)
            if shape.block_type:
                format = Format.of_blocks(shape.dtype, shape.width)
                made.rows.copy_(random_packed(format, (1, shape.rows, shape.width), torch.Generator()).codes[0])
            else:
                made.rows.view(getattr(torch, shape.dtype)).copy_(torch.randn(shape.rows, shape.width))
            made.load(lambda _: 0.5)
            return made

        embedding, few = table(TableShape(64, model.hidden, "bfloat16")), replace(batch, history=batch.history % 64)
        yield Case("embed", lambda each: partial(each.embed, embedding, model.streams, few), exact=True)
        place = torch.arange(config.heads, device=self._device)
        multipliers = torch.randint(1 << 44, (config.ngram,), device=self._device)
        hashing = operands.NgramHash(multipliers, place * 0 + 1009, place * 1009, config.boundary_token)
        ngrams = table(TableShape(1009 * config.heads, config.row_width, "float8_e4m3fn"))
        yield Case("gather_ngrams", lambda each: partial(each.gather_ngrams, ngrams, hashing, batch, dtype), exact=True)
        if config.row_width % GROUP == 0:
            packed = table(TableShape(1009 * config.heads, config.row_width, "IQ4_NL"))
            yield Case("gather_ngrams, IQ4_NL", lambda each: partial(each.gather_ngrams, packed, hashing, batch, dtype))

        count, hidden = model.streams, model.hidden
        norms, taps = self._norm(3, count, hidden), self._random(config.taps, count * hidden)
        weights = operands.PleWeights(1e-6, config.ngram, norms[0], norms[1], norms[2], taps)
        streams, projected = self._random(self._tokens, count, hidden), self._input(self._tokens, (count + 1) * hidden)
        ring = self._input(self._capacity.slots, sizes.ring_length(config.reach, _DRAFTS), count * hidden)

        def add(each: Kernels) -> Call:
            own = ring.clone()
            return _changing(streams.clone(), lambda streams: each.add_ngrams(streams, projected, weights, own, batch))

        yield Case("add_ngrams", add)

    def _sampling(self) -> Iterator[Case]:
        rows, vocabulary = len(self._batch.rows), self._config.vocabulary
        slots, logits = (
            torch.arange(rows, dtype=torch.int32, device=self._device),
            self._random(rows, vocabulary, scale=3),
        )
        seen = (logits > 6).int() * 2
        state = operands.SamplingState(
            knobs=logits.new_tensor([1, 20, 0.95, 0, 0.5, 0.1, 1.1]).repeat(rows, 1),
            seeds=slots.long(),
            seen=seen,
            bias=self._random(rows, vocabulary),
            allowed=seen.new_empty(rows, 1, -(-vocabulary // 32)).random_(),
        )
        yield Case("sample", lambda each: partial(each.sample, logits, slots, slots, clone(state)), exact=True)

    def _sequences(self) -> Iterator[Case]:
        config, batch, count = self._config, self._batch, self._capacity.slots
        slots, starts = (x[batch.before == 0] for x in (batch.slots, batch.positions))
        sequences = operands.Sequences(batch.history, slots.new_zeros(count), slots.new_zeros(count))
        stops = self._random(count, config.vocabulary) > 1.5
        endings = operands.Endings(stops, slots.new_full((count,), config.positions))
        drawn = batch.history[batch.slots, batch.positions + 1] // (1 + (self._random(self._tokens) > 1).int())

        def accept(each: Kernels) -> Call:
            own, seen, out = clone(sequences), stops.int(), torch.empty_like(drawn)
            return lambda: (each.accept_drafts(drawn, batch, own, seen, endings, out), out, seen, *vars(own).values())

        def extend(each: Kernels) -> Call:
            own = clone(sequences)

            def call() -> tuple[Tensor, Tensor]:
                each.extend(own.newest, own.history, slots, starts, slots)
                return own.newest, own.history

            return call

        yield Case("accept_drafts", accept, exact=True)
        yield Case("extend", extend, exact=True)
        streams, last = (self._random(rows, config.streams, config.hidden) for rows in (self._tokens, count))
        kept = 1 + slots % (self._tokens // len(slots))
        yield Case(
            "keep_streams",
            lambda each: _changing(last.clone(), lambda own: each.keep_streams(own, streams, slots, kept)),
            exact=True,
        )


def _changing(tensor: Tensor, change: Callable[[Tensor], None]) -> Call:
    def call() -> Tensor:
        change(tensor)
        return tensor

    return call


def _sum(parts: Tensor) -> Tensor:
    return parts.float().sum(0)
