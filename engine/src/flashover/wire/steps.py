"""Messages between the scheduler and a runner.

A runner executes plans in the order sent and answers each with one result. A slot's tokens, length and page list
live on the device, so the scheduler can plan a step before it has the result of the one before.
"""

from msgspec import Struct

from flashover.plan.depth import most_drafts
from flashover.plan.types import FREE_DRAFTS, StepCosts
from flashover.spec.vision import VisionConfig
from flashover.wire.copies import Copy, FileOrder
from flashover.wire.pictures import Paste, Picture, Viewing

PACED_BITS = 4  # beside streams, a step's count of tokens has only so many significant bits


class Sampling(Struct, frozen=True):
    """How a sequence's tokens are drawn. The draw depends only on the logits, the seed and the position."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # this and the next count generated tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too
    seed: int = 0  # a signed 64-bit integer
    logprobs: int | None = None  # how many alternatives to report beside each token; None reports nothing
    logit_bias: dict[int, float] = {}  # added to these tokens' logits before the penalties


class Resume(Struct, frozen=True):
    """A `Restore` has filled the slot and the last of these pages."""

    length: int
    pages: list[int]  # the slot's first ones


class Admission(Struct, frozen=True):
    """Start a sequence in a slot: at length 0 and with no pages, unless it resumes from a snapshot."""

    slot: int
    tokens: list[int]  # the prompt, then whatever was generated before the sequence was last evicted
    prompt_length: int
    sampling: Sampling
    resume: Resume | None = None
    # An answer ends with one of these tokens, or with that at this position. No draft is accepted from there on, so
    # that the slot's state stays that of the answer.
    stop_tokens: frozenset[int] = frozenset()
    last_position: int = 2**31 - 1
    pictures: list[Picture] = []


class Row(Struct, frozen=True):
    """Run a slot's next `count` tokens. Prefill, decode and verification differ only in the count.

    A count of 0 draws again from the logits that were kept when the slot's mask was late. A step has only such rows or
    none.
    """

    slot: int
    count: int
    new_pages: list[int] = []  # appended to the slot's pages, which must then cover its length plus `count`
    sample: bool = True  # true when the row reaches the last known token: draw the next one and append it
    score: bool = False  # report the log-probability of each known token that follows one of the row's
    drawn: list[int] = []  # in a pipeline, the row's first tokens if the last stage drew them, for the other stages
    kept: int = 0  # in a pipeline, how many tokens of the slot's last row stand, if that one had drafts
    distance: int = 0  # its new drafts repeat the tokens that stand this far back. With 0, the MTP layer makes them


class Leg(Struct, frozen=True):
    """Take a haul's tokens through the layers from `first` to before `stop`. The runner keeps them for the next leg.

    A haul is a set of rows that neither sample nor score. Until its last leg has run, nothing else names their slots.
    """

    tokens: int
    first: int
    stop: int
    last: bool
    rows: list[Row] = []  # these and the pastes come with the first leg
    pastes: list[Paste] = []


class StepPlan(Struct, frozen=True, tag=True):
    """No slot has two rows. A step may have none, and only copy."""

    step: int
    rows: list[Row]
    admissions: list[Admission] = []
    verify: int = 0  # each row of `round` is its last known token and this many drafts, and yields one more than stand
    draft: int = 0  # how many drafts to make for each row that samples
    masked: bool = False  # sampling waits for the step's `Masks`, which are sent before any later plan
    pages_held: int | None = None  # no page from this one on is in use or cached. None stands for all of them
    before: list[Copy] = []  # made before the admissions. Each of these lists is in order
    beside: list[Copy] = []  # made after those, while the rows run
    after: list[Copy] = []
    files: list[FileOrder] = []  # begun when the step has ended
    viewing: Viewing | None = None  # done before the rows run
    reading: int = 0  # how many of the last rows have no drafts, whatever the others have
    leg: Leg | None = None  # run before the rows, which then only decode

    @property
    def round(self) -> list[Row]:
        """The rows that have drafts."""
        return self.rows[: len(self.rows) - self.reading] if self.verify else []


class Masks(Struct, frozen=True, tag=True):
    """The tokens that grammars allow, worked out while the forward pass runs."""

    slots: dict[int, bytes]  # a bit for each token, in 32-bit words, for each position whose token can stand
    late: list[int] = []  # slots whose masks allow only a stand-in token. Their logits are kept for a later draw


class TokenScore(Struct, frozen=True):
    """Log-probabilities under the model's own distribution, before penalties, temperature and filters."""

    logprob: float
    top: list[tuple[int, float]]  # (token, log-probability), likeliest first
    rank: int = 0  # of a prompt's token among all, from 1


class RowResult(Struct, frozen=True):
    tokens: list[int] = []  # empty when the row did not sample
    scores: list[TokenScore] = []  # one for each token, when the sequence asked for them
    known_scores: list[TokenScore] = []  # for `Row.score`: one for each of the row's tokens but one that samples
    failed: bool = False  # the logits that follow `tokens` were not finite
    drafts: list[int] = []


class StepResult(Struct, frozen=True, tag=True):
    step: int
    rows: list[RowResult]  # in the plan's order


class Limits(Struct, frozen=True):
    """What a runner allocated. One sequence of `max_model_len` tokens always fits in the pages."""

    slots: int  # numbered from 0
    pages: int  # numbered from 0
    page_size: int  # tokens
    max_model_len: int  # only drafts take a slot's length past this
    step_tokens: int  # the most tokens in one plan; at least `slots`
    stages: int = 1
    drafts: int = 0  # the most that the MTP layer makes for a round
    snapshots: int = 0  # places on the cards
    host_snapshots: int = 0  # the size of the host memory, which pages share
    vocabulary: int = 0
    pass_seconds: float = 0.0  # that a large step is expected to wait for experts, however many tokens it has
    snapshot_cells: int = 1
    step_cells: int = 1 << 30  # that a step may move beside its rows
    disk_cells: int = 0
    cell_bytes: int = 0  # on all ranks together
    ranks: int = 1
    lends_pages: bool = False  # a card keeps experts in the pages that are free
    vision: VisionConfig | None = None  # if the tower is loaded
    picture_tokens: int = 0  # the most that it takes at once
    token_operations: float = 1.0  # that the first stage's ranks each do for a token of a prompt
    costs: StepCosts = FREE_DRAFTS
    only_lookups: bool = False  # as in a `Capacity`
    layers: int = 1  # of the whole model
    rows_in_files: bool = False  # some of the PLE table's

    @property
    def depth(self) -> int:
        """The most drafts in any round."""
        return most_drafts(self.drafts, self.only_lookups)
