"""The masks that need no grammar: a least length, banned words and a budget for thinking.

They are cheap, so the scheduler works them out itself, and lays them over a grammar's if the request has one.
"""

from dataclasses import dataclass, field, replace

from flashover.scheduler.matcher import Matcher
from flashover.wire.requests import Request, Steering

_NO_WAY = "The output cannot go on without one of bad_words. Remove some, or change its schema or pattern."


def must_steer(steering: Steering, generated: list[int], most_to_come: int) -> bool:
    """Whether a step that brings at most this many more tokens needs masks. A budget needs none until it is near."""
    if steering.least or steering.banned:
        return True
    if (budget := steering.budget) is None or len(generated) + most_to_come <= budget.free:
        return False
    return (budget.opener is None or generated[:1] in ([], [budget.opener])) and budget.closing[-1] not in generated


@dataclass(eq=False)
class _Beginning:
    """The first tokens of some banned words."""

    longer: dict[int, "_Beginning"] = field(default_factory=dict)
    last_tokens: set[int] = field(default_factory=set)  # each would complete one


@dataclass(frozen=True)
class _Place:
    count: int = 0  # of the generated tokens
    begun: tuple[_Beginning, ...] = ()  # those that the tokens end with
    closing: tuple[int, ...] = ()  # what has yet to be written, if the budget is to end the thinking


class Steered:
    """It stands in the place of a sequence's `Matcher`."""

    def __init__(self, request: Request, steering: Steering, vocabulary: int, matcher: Matcher | None) -> None:
        self._steering, self._stop_tokens, self._matcher = steering, request.stop_tokens, matcher
        self._size, self._error = -(-vocabulary // 32) * 4, ""
        self._root = _Beginning()
        for *first, last in steering.banned:
            beginning = self._root
            for token in first:
                beginning = beginning.longer.setdefault(token, _Beginning())
            beginning.last_tokens.add(last)
        self._always = _without(b"\xff" * self._size, self._root.last_tokens)
        self._early = _without(self._always, self._stop_tokens)
        self._place = _Place(closing=tuple(steering.budget.closing) if steering.budget else ())
        self._drafts: list[int] = []
        self.masks: list[bytes] | None = None

    @property
    def error(self) -> str:
        return self._error or (self._matcher.error if self._matcher else "")

    def fileno(self) -> int:
        return self._matcher.fileno() if self._matcher else -1

    def start(self, generated: list[int], drafts: list[int]) -> "Steered":
        """A grammar has its masks from the first token on, so only a sequence without one can have tokens here."""
        if self._matcher:
            self._settle()
        else:
            self.advance(generated, drafts)
        return self

    def advance(self, tokens: list[int], drafts: list[int]) -> None:
        for token in tokens:
            self._place = self._after(self._place, token)
        self._drafts = drafts
        if self._matcher:
            self._matcher.advance(tokens, drafts)
        self._settle()

    def read(self) -> None:
        if self._matcher:
            self._matcher.read()
            self._settle()

    def close(self) -> None:
        if self._matcher:
            self._matcher.close()

    def _settle(self) -> None:
        grammar = self._matcher.masks if self._matcher else [None] * (1 + len(self._drafts))
        self.masks, place = None if grammar is None else [], self._place
        for allowed, draft in zip(grammar or (), [*self._drafts, None], strict=False):
            assert self.masks is not None
            self.masks.append(mask := self._mask(place, allowed))
            if draft is None or not _allows(mask, draft):
                break
            place = self._after(place, draft)

    def _after(self, place: _Place, token: int) -> _Place:
        begun = tuple(each.longer[token] for each in (self._root, *place.begun) if token in each.longer)
        closing, budget = place.closing, self._steering.budget
        if budget and closing:
            if token == closing[-1] or (not place.count and budget.opener not in (None, token)):
                closing = ()
            elif token == closing[0] and place.count + 1 >= budget.free:  # the model may have begun it by itself
                closing = closing[1:]
        return replace(place, count=place.count + 1, begun=begun, closing=closing)

    def _forced(self, place: _Place) -> int | None:
        budget = self._steering.budget
        return place.closing[0] if budget and place.closing and place.count >= budget.free else None

    def _mask(self, place: _Place, grammar: bytes | None) -> bytes:
        """A grammar wins over the budget, as within a character, and over the least length once it has ended."""
        if (forced := self._forced(place)) is not None and (grammar is None or _allows(grammar, forced)):
            return (1 << forced).to_bytes(self._size, "little")
        completing = set[int]().union(*(each.last_tokens for each in place.begun))
        for own in (self._early, self._always)[place.count >= self._steering.least :]:
            if (mask := _without(_both(own, grammar), completing)) != bytes(self._size):
                return mask
        self._error = _NO_WAY
        return grammar or b"\xff" * self._size


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def _both(mask: bytes, other: bytes | None) -> bytes:
    if other is None:
        return mask
    return (int.from_bytes(mask, "little") & int.from_bytes(other, "little")).to_bytes(len(mask), "little")


def _without(mask: bytes, tokens: set[int] | frozenset[int]) -> bytes:
    bits = bytearray(mask)
    for token in tokens:
        bits[token >> 3] &= ~(1 << (token & 7))
    return bytes(bits)
