"""What a plan says: which ranks hold which layers, how much they allocate, and where experts and PLE rows live."""

from dataclasses import dataclass

from flashover.plan.depth import most_drafts


@dataclass(frozen=True)
class RankDevice:
    """What one rank finds. Sizes are bytes, and on a CPU the device's memory is the host's."""

    gpu: bool
    total: int
    free: int  # with the process's own context already taken
    host_free: int  # of its node, which the node's ranks share
    name: str = "CPU"  # as the driver gives it
    bfloat16: bool = True
    node: int = 0
    bandwidth: float = 0.0  # bytes a second; 0 means that the name is to be looked up
    products: float = 0.0  # operations a second
    link: float = 0.0  # bytes a second from pinned host memory
    unified: bool = False  # its memory is the host's


@dataclass(frozen=True)
class Capacity:
    """The same on every rank. The last slot and the last page are spares, for warming up and for padding graphs."""

    slots: int
    pages: int
    page_size: int
    max_model_len: int
    step_tokens: int
    drafts: int = 0  # the most that the MTP layer makes for a round
    snapshots: int = 0  # on the cards
    host_snapshots: int = 0  # the size of the host memory for prefixes, which pages share
    snapshot_cells: int = 1  # this and the rest are as in `Limits`
    step_cells: int = 1 << 30
    disk_cells: int = 0
    cell_bytes: int = 0
    head_copy: bool = True  # drafts read a copy of the output head in 4 bits
    only_lookups: bool = False  # drafts are looked up, although no MTP layer makes any

    @property
    def depth(self) -> int:
        """The most drafts in any round."""
        return most_drafts(self.drafts, self.only_lookups)

    @property
    def context_tokens(self) -> int:
        """What the pages hold for all the sequences together."""
        return (self.pages - 1) * self.page_size


@dataclass(frozen=True)
class ExpertSplit:
    """Where one rank keeps the routed experts of its layers, when its card does not hold them all for good.

    A berth is room on the card for one expert of any layer.
    """

    berths: int  # that are the cache's own
    pinned: int  # of each layer, the first experts, which have a copy in pinned host memory
    in_files: bool = False  # the others may leave the card too, and are then read from the checkpoint's files
    borrows: bool = False  # pages and workspace that are not in use are berths as well
    workspace: int = 0  # berths' worth of workspace that the largest step needs beyond a small step's
    staging: int = 0  # berths' worth of each of the two buffers through which a large step streams experts


@dataclass(frozen=True)
class StagePlan:
    """A stage's ranks are consecutive, on one node and on cards of one kind."""

    first_layer: int
    layer_count: int
    ranks: tuple[int, ...]
    dtype: str
    experts: ExpertSplit | None = None  # None when all stay on the card
    tower_on_card: bool = False  # or else in pinned host memory, if the stage has the vision tower at all

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.first_layer + self.layer_count)


@dataclass(frozen=True)
class TableSplit:
    """A PLE table's rows in each tier, in this order. Each rank of the stage has its own copy of the device's rows."""

    device: int
    pinned: int
    file: int


@dataclass(frozen=True)
class StepCosts:
    """The likely seconds of a decode step's parts, from which the planner chooses drafts, and the scheduler a depth."""

    fixed: float = 1.0  # for the weights that every token reads
    sequence: float = 0.0  # for one's state
    experts: float = 0.0  # of one token, on the card
    misses: float = 0.0  # to fetch those of them that are not there
    draft: float = 0.0  # for a pass of the MTP layer
    verifying: float = 0.0  # for a round's own small kernels
    spread: float = 1.0  # all the experts, over those of one token

    def seconds(self, sequences: int, depth: int, passes: int) -> float:
        """Neighbouring tokens share experts: in real text, 4, 8 and 16 touch 2.8, 4.5 and 7 times as many as one."""
        unshared = sequences * (1 + depth) ** 0.75
        touched = self.spread * (1 - (1 - 1 / self.spread) ** unshared)
        tokens = touched * self.experts + sequences * (1 + depth) * self.misses
        verifying = self.verifying + sequences * self.sequence / 2 if depth else 0.0
        return float(self.fixed + sequences * self.sequence + tokens + verifying + passes * self.draft)


FREE_DRAFTS = StepCosts()


@dataclass(frozen=True)
class Plan:
    stages: tuple[StagePlan, ...]
    capacity: Capacity
    tables: dict[int, TableSplit]  # by layer
    pass_seconds: float = 0.0  # estimated for a large step to fetch its missing experts, on the slowest stage
    picture_tokens: int = 0  # the most that the first stage's tower takes at once. With 0, there is no tower
    costs: StepCosts = FREE_DRAFTS

    def stage_of(self, rank: int) -> StagePlan:
        return next(stage for stage in self.stages if rank in stage.ranks)

    def embeds(self, stage: StagePlan) -> bool:
        """The last stage needs its own copy of the embedding to draft."""
        return stage == self.stages[0] or (stage == self.stages[-1] and self.capacity.drafts > 0)


@dataclass(frozen=True)
class Place:
    """Where a rank runs, and how it finds the others. One rank alone needs none of the addresses."""

    rank: int = 0
    card: int = 0  # its number among its node's runners
    store: str = ""  # `file://PATH`, through which the ranks of one host meet
    folder: str = ""  # its node's private folder for sockets, which lasts until the engine is ready
    hosts: tuple[str, ...] = ()  # every node's name or address, if there are several; they meet over the control link
    position: int = 0  # of its card among the node's visible ones, when the settings name none
