"""What the scheduler knows of one request."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from flashover.scheduler.hashes import HashedPrompt
from flashover.scheduler.matcher import Matcher
from flashover.scheduler.outlook import Outlook
from flashover.scheduler.prefixes import Claim
from flashover.scheduler.steering import Steered
from flashover.scheduler.tree import Snapshot
from flashover.wire.pictures import Picture
from flashover.wire.requests import Finish, Request, Update
from flashover.wire.steps import Row, RowResult, TokenScore


@dataclass(eq=False)
class Sequence:
    """Counts take each step in flight to accept no draft, and are corrected when its result arrives."""

    request: Request
    page_size: int
    matcher: Matcher | Steered | None = None
    cold: bool = False  # it may resume from no snapshot but the one that it is parked in
    outlook: Outlook | None = None  # where the engine drafts
    generated: list[int] = field(default_factory=list)
    prompt_scores: list[TokenScore] = field(default_factory=list)
    awaited: int = 0  # rows in flight that sample
    unsure: int = 0  # their drafts
    read: int = 0  # the most of its prompt that has ever been planned
    passed: int = 0  # prompt tokens of the later requests that started while it waited
    cached: int | None = None  # the length that it first started from
    claim: Claim = field(default_factory=Claim)
    parked: Snapshot | None = None  # where it stood when it was evicted

    slot: int = -1  # this and the rest mean something only while the sequence runs
    leaving: bool = False  # it is evicted once its rows in flight have ended
    hauled: bool = False  # its latest row is in a haul, whose last leg has not been planned
    new_pages: list[int] = field(default_factory=list)  # those that no row has named yet
    length: int = 0  # of the slot, once the steps in flight have run
    save_points: list[int] = field(default_factory=list)  # rising lengths at which to take snapshots
    blind_from: int | None = None  # where the step being planned must stop, for want of a picture
    drafted: int = 0  # how many drafts the device will have ready
    drafts: list[int] = field(default_factory=list)  # as of the last result
    drawn: list[int] = field(default_factory=list)  # in a pipeline, what only the last stage knows yet
    kept: int = 0  # likewise

    @cached_property
    def prompt(self) -> HashedPrompt:
        return HashedPrompt(self.request, self.page_size)

    @property
    def known(self) -> int:
        """Tokens that the device will know once the steps in flight have run."""
        return len(self.request.prompt) + len(self.generated) + self.awaited

    @property
    def decoding(self) -> bool:
        return self.known - self.length <= 1 and not self.hauled

    @property
    def late(self) -> bool:
        """All its tokens have run, but its mask missed that step, so the next token has yet to be drawn."""
        return self.known == self.length

    @property
    def to_go(self) -> int:
        """The most that its next row can take."""
        return (self.save_points[0] if self.save_points else self.known) - self.length

    @property
    def readable(self) -> int:
        """The most that its next row can take now."""
        return self.to_go if self.blind_from is None else min(self.to_go, self.blind_from - self.length)

    @property
    def pictures_ahead(self) -> list[Picture]:
        """Those that it has not read to their end."""
        pictures = self.request.pictures
        return pictures[bisect_right(pictures, self.length, key=lambda picture: picture.end) :]

    @property
    def longest(self) -> int:
        """The slot's greatest useful length. The last token is sampled but never run."""
        return len(self.request.prompt) + self.request.max_tokens - 1

    @property
    def needs_scores(self) -> bool:
        return self.request.score_prompt and not self.generated

    def advance(self, count: int, verify: int = 0) -> Row:
        """Make the row for its next `count` known tokens and `verify` drafts, and count it as run."""
        sample, score = self.length + count == self.known, self.needs_scores and self.length < len(self.request.prompt)
        row = Row(self.slot, count + verify, self.new_pages, sample, score, self.drawn, self.kept)
        self.new_pages, self.drawn, self.kept = [], [], 0
        self.length += count
        self.awaited += sample
        self.unsure += verify
        if sample and self.outlook:
            self.outlook.expect(verify)
        return row

    def with_drafts(self, row: Row, count: int) -> Row:
        """Have its latest row end by making this many, if it samples."""
        self.drafted = count * row.sample
        return replace(row, distance=self.outlook.distance) if self.drafted and self.outlook else row

    def note_read(self, start: int) -> int:
        """Return how many of the prompt's tokens its latest row, which began at `start`, is the first to run."""
        before, self.read = max(self.read, start), max(self.read, min(self.length, len(self.request.prompt)))
        return max(0, self.read - before)

    def miss(self, verify: int) -> None:
        """Count the row in flight as one that draws nothing, and so accepts none of its `verify` drafts."""
        self.awaited -= 1
        self.unsure -= verify
        if self.outlook:
            self.outlook.miss()

    def record(self, start: int, verify: int, result: RowResult) -> Update | None:
        """Take in the result of a row that began at position `start`, and return what the server should hear."""
        request = self.request
        if result.known_scores:
            self.prompt_scores[start:] = result.known_scores  # a recomputed prompt overwrites its earlier scores
        if not result.tokens:
            return Update(request.id, finish="failed") if result.failed else None
        self.awaited -= 1
        self.unsure -= verify
        self.length += len(result.tokens) - 1
        self.drafts = result.drafts
        if self.outlook:
            self.outlook.record(result.tokens)

        tokens, finish = self._until_the_end(result)
        if self.matcher and not finish:
            self.matcher.advance(tokens, result.drafts)
        cached = 0 if self.generated else self.cached or 0
        self.generated += tokens
        prompt_scores, self.prompt_scores = self.prompt_scores, []
        return Update(request.id, tokens, result.scores[: len(tokens)], prompt_scores, finish, cached)

    def _until_the_end(self, result: RowResult) -> tuple[list[int], Finish | None]:
        for count, token in enumerate(result.tokens, 1):
            if token in self.request.stop_tokens:
                return result.tokens[:count], "stop"
            if len(self.generated) + count == self.request.max_tokens:
                return result.tokens[:count], "length"
        return result.tokens, "failed" if result.failed else None
