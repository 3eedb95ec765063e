"""What one rank's share of the model takes on its card."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

from flashover.plan import sizes, tower
from flashover.plan.depth import LOOKUP_TOKENS, ROUND_TOKENS, most_drafts
from flashover.plan.experts import SMALL_STEP, STREAMED_STEP, mean_record, staging_room
from flashover.plan.sharding import shard
from flashover.plan.types import Capacity, ExpertSplit
from flashover.spec.census import Census
from flashover.spec.config import ModelConfig
from flashover.spec.dense import products, row_bytes
from flashover.spec.formats import item_size
from flashover.spec.shapes import HEAD, Shapes, head_shapes, layer_shapes, mtp_shapes
from flashover.spec.vision import VisionConfig

_BLOCKS_IN_A_PAGE = 16
_LIBRARIES = 448 << 20  # kernel binaries, cuBLAS, `sizes.PAGE_BUFFER` and the allocator's rounding
_NCCL = 384 << 20
_GRAPHS, _GRAPHS_A_LAYER = 128 << 20, 4 << 20


def page_size(config: ModelConfig) -> int:
    return _BLOCKS_IN_A_PAGE * config.attention.block


def records_of(census: Census, layers: range, itemsize: int) -> list[int]:
    """The bytes of a record of each layer."""
    formats = list(map(census.formats_of, layers))
    found = {each: sizes.record_bytes(census.config, each, itemsize) for each in set(formats)}
    return [found[each] for each in formats]


def record_of(census: Census, layers: range, itemsize: int) -> int:
    return mean_record(records_of(census, layers, itemsize))


@dataclass(frozen=True)
class RankFootprint:
    """One rank's part of a stage."""

    census: Census
    layers: range
    width: int
    dtype: str
    gpu: bool
    table_bytes: dict[int, int]  # PLE rows on the device, by layer
    drafts: int = 0
    int8_dense: bool = False
    int8_keys: bool = False
    draft_vocabulary: int | None = None
    experts: ExpertSplit | None = None
    picture_tokens: int = 0  # as in a `Plan`
    tower_on_card: bool = False
    only_lookups: bool = False  # as in a `Capacity`

    @property
    def depth(self) -> int:
        """The most drafts in any round."""
        return most_drafts(self.drafts, self.only_lookups)

    @property
    def last(self) -> bool:
        return self.layers.stop == self.census.config.layers

    @property
    def drafting(self) -> bool:
        return self.last and self.drafts > 0

    @cached_property
    def config(self) -> ModelConfig:
        """The geometry of only these layers, at this width, with the MTP layer as one more where it is held."""
        config = shard(self.census.config, self.width)
        ple = replace(config.ple, layers=tuple(layer for layer in config.ple.layers if layer in self.layers))
        mixers = config.mixers[self.layers.start : self.layers.stop]
        return replace(config, mixers=(*mixers, "attention") if self.drafting else mixers, ple=ple)

    @property
    def itemsize(self) -> int:
        return item_size(self.dtype)

    @cached_property
    def dense_bytes(self) -> int:
        config = self.config
        head, fusion = sizes.head_parameters(config, self.width), sizes.fusion_parameters(config)
        count = sizes.layer_parameters(config) + self.last * head + self.drafting * fusion
        saved = sum(self._saved(shapes) for shapes in self._dense_shapes()) if self.census.dense else 0
        if not self.int8_dense:
            return count * self.itemsize - saved
        head_rows = self.last * ceil(config.vocabulary / self.width)
        return count + self.itemsize * sizes.dense_rows(config, head_rows, self.drafting) - saved

    def _dense_shapes(self) -> Iterator[Shapes]:
        config = shard(self.census.config, self.width)
        yield from (layer_shapes(config, layer) for layer in self.layers)
        if self.last:
            yield head_shapes(replace(config, vocabulary=ceil(config.vocabulary / self.width)))
        if self.drafting:
            yield mtp_shapes(config)

    def _saved(self, shapes: Shapes) -> int:
        """The bytes that these take less than the usual, because the checkpoint quantised some of them."""
        saved = 0
        for names in products(tuple(name for name, shape in shapes.items() if len(shape) == 2)):
            columns = shapes[names[0]][1]
            forms = [self.census.dense_form(name, columns) for name in names]
            for name, form in zip(names, forms, strict=True) if any(forms) else ():
                own = row_bytes(form, columns, self.itemsize) + 4 * (not all(forms))
                saved += shapes[name][0] * (self._usual_row(columns) - own)
        return saved

    def _usual_row(self, columns: int) -> int:
        return columns + self.itemsize if self.int8_dense else columns * self.itemsize

    @property
    def draft_head_bytes(self) -> int:
        """The rows of the output head that this rank reads for a draft, apart from the few that it picks out."""
        config = self.config
        rows = ceil((sizes.draft_rows(config, self.draft_vocabulary, self.width) or config.vocabulary) / self.width)
        if not self.draft_vocabulary:
            return sizes.coarse_bytes(rows, config.hidden)
        if form := self.census.dense_form(HEAD, config.hidden):
            return rows * row_bytes(form, config.hidden, self.itemsize)
        return rows * self._usual_row(config.hidden)

    @property
    def _copies_head(self) -> bool:
        """Whether those rows are beside the head, and not part of it."""
        if self.draft_vocabulary:
            return self.drafting and self.width > 1 and self.draft_vocabulary < self.config.vocabulary
        return self.drafting

    @cached_property
    def expert_bytes(self) -> int:
        """One routed expert of each layer."""
        formats = Counter(map(self.census.formats_of, range(self.layers.start, self.layers.stop + self.drafting)))
        return sum(count * sizes.expert_bytes(self.config, each, self.itemsize) for each, count in formats.items())

    @property
    def held(self) -> int:
        """The most experts of a layer that one rank has."""
        return ceil(self.census.config.experts.count / self.width)

    @cached_property
    def records(self) -> list[int]:
        return records_of(self.census, self.layers, self.itemsize)

    @cached_property
    def record(self) -> int:
        return mean_record(self.records)

    @property
    def staging(self) -> int:
        """The berths' worth of memory through which a large step streams."""
        return staging_room(self.experts.staging, self.records) if self.experts else 0

    def idle_berths(self, capacity: Capacity) -> int:
        """The experts that the card holds while contexts are short and no prompt is being read."""
        if (split := self.experts) is None:
            return len(self.layers) * self.held
        # A berth lies within one tensor, of which each attention layer has three, and so about half of one is lost.
        in_pages = max(0, capacity.pages * self.page // self.record - 3 * self.config.mixers.count("attention") // 2)
        return split.berths + split.borrows * (split.workspace + self.staging + in_pages)

    @property
    def vision(self) -> VisionConfig | None:
        """The stage's tower. Only its first rank runs that, and a plan goes by the rank that needs the most."""
        return self.census.vision if self.picture_tokens and self.layers.start == 0 else None

    @property
    def tower_bytes(self) -> int:
        return sum(tower.part_parameters(self.vision, self.config.hidden)) * self.itemsize if self.vision else 0

    @cached_property
    def slot(self) -> int:
        coordinates = 12 * self.config.positions if self.picture_tokens else 0
        return sizes.slot_bytes(self.config, self.itemsize, self.depth, self.drafts > 0) + coordinates

    @cached_property
    def snapshot(self) -> int:
        return sizes.state_bytes(self.config, self.itemsize, self.depth, self.drafts > 0) + self.page

    @cached_property
    def page(self) -> int:
        return page_size(self.config) * sizes.token_bytes(self.config, self.itemsize, self.int8_keys)

    @cached_property
    def fixed(self) -> dict[str, int]:
        """What no setting of the capacity changes."""
        cached = replace(self, drafts=0).expert_bytes if self.experts else 0
        experts = (self.expert_bytes - cached) * self.held
        alone = self.width == 1 and len(self.layers) == self.census.config.layers
        graphs = _GRAPHS + _GRAPHS_A_LAYER * len(self.layers) * (2 if self.drafts else 1)
        # For forward passes with and without the cache's kernels, or for the four shapes that lookups add.
        graphs += graphs // 4 * bool(self.experts or self.only_lookups)
        round_tokens = ROUND_TOKENS if self.drafts else self.only_lookups * LOOKUP_TOKENS
        round_logits = self.last * 8 * round_tokens * self.config.vocabulary  # as computed, and as penalised
        return {
            "weights": self.dense_bytes
            + experts
            + self._copies_head * self.draft_head_bytes
            + self.tower_on_card * self.tower_bytes,
            "experts": max(self.records) + self.experts.berths * self.record if self.experts else 0,
            "ple": sum(self.table_bytes.get(layer, 0) for layer in self.config.ple.layers),
            "graphs": self.gpu * (graphs + round_logits),
            "runtime": self.gpu * (_LIBRARIES + (0 if alone else _NCCL)),
        }

    def workspace(self, tokens: int) -> int:
        """The tower runs before a step's rows, in their room."""
        text = self.text_workspace(tokens)
        if self.vision is None:
            return text
        largest = self.vision, self.config.hidden, self.picture_tokens, self.itemsize
        beside = self.text_workspace(min(tokens, SMALL_STEP)) + self.sent_bytes(tokens)
        return tower.lasting_bytes(*largest) + max(text, beside + tower.passing_bytes(*largest, self.tower_on_card))

    def sent_bytes(self, tokens: int) -> int:
        """A stage before the last holds on to the streams that it has sent until it sends the next."""
        return 0 if self.last else tokens * self.config.streams * self.config.hidden * 4

    def text_workspace(self, tokens: int) -> int:
        config = self.config
        sums = 2 if self.width > 1 else 0
        in_transit = 2 * config.streams if len(self.layers) < self.census.config.layers else 0
        widened = (
            (self.int8_dense or bool(self.census.dense)) * min(sizes.WIDENED_AT_ONCE, self.dense_bytes) * self.itemsize
        )
        between_ranks = tokens * (sums + in_transit) * config.hidden * 4
        staging = self.staging * self.record if self.experts and tokens >= STREAMED_STEP else 0
        return sizes.workspace_bytes(config, tokens, self.dtype) + between_ranks + widened + staging

    def usage(self, capacity: Capacity) -> dict[str, int]:
        """Bytes at the peak, apart from the process's context."""
        return self.fixed | {
            "state": capacity.slots * self.slot + capacity.snapshots * self.snapshot,
            "pages": capacity.pages * self.page,
            "workspace": self.workspace(capacity.step_tokens),
        }


def weight_bytes(census: Census) -> int:
    """What the whole model's weights take on one card in 16 bits, without the MTP layer."""
    return RankFootprint(census, range(census.config.layers), 1, "float16", True, {}).fixed["weights"]
