"""Gets the pictures of running sequences through the tower, just before their tokens are read.

A sequence sits out until the pictures within a step's reach are through, so that one which runs alone is always cut
alike. The tower's work is counted in prompt tokens, and is spread over steps while answers are streaming.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, inf

from flashover.plan.tower import HELD_PICTURES, part_operations
from flashover.scheduler.sequence import Sequence
from flashover.wire.pictures import NO_PIXELS, Look, Paste, Picture, Pixels, Viewing
from flashover.wire.requests import Update
from flashover.wire.steps import Limits

_LEAST_COST = 6  # prompt tokens that launching one part is worth, however small the picture
_SLOWNESS = 1.5  # how much longer the tower takes for an operation than a paced step does


@dataclass
class _Held:
    """A picture that the first rank has."""

    picture: Picture
    done: int = 0  # parts of the tower


class Sight:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._room = limits, HELD_PICTURES * limits.picture_tokens
        self._parts = limits.vision.parts if limits.vision else 0
        self._held: dict[bytes, _Held] = {}
        self._pixels: dict[bytes, memoryview] = {}
        self._asked: dict[bytes, set[int]] = {}  # of which requests
        self._wants: list[Update] = []

    def take_wants(self) -> list[Update]:
        """Return what the server is to be asked for."""
        wants, self._wants = self._wants, []
        return wants

    def receive(self, pixels: Pixels) -> None:
        if self._asked.pop(pixels.digest, None):
            self._pixels[pixels.digest] = pixels.data

    def plan(self, prefilling: list[Sequence], budget: int | None) -> Viewing | None:
        """Order up to `budget` of the tower's work, if there is a limit, and set how far each sequence may read."""
        if not (self._held or self._pixels or self._asked or any(each.request.pictures for each in prefilling)):
            return None
        ahead = {each: self._ahead(each, self._limits.step_tokens) for each in prefilling}
        needed = {picture.digest for pictures in ahead.values() for picture in pictures}
        dropped = [digest for digest in self._held if digest not in needed]
        for digest in dropped:
            del self._held[digest]
        self._ask(prefilling)
        waiting = {each for each, pictures in ahead.items() if not all(map(self._has, pictures))}
        reading = any(each not in waiting and all(map(self._is_through, ahead[each])) for each in ahead)
        allowed = ceil(budget / 2) if budget and reading else budget
        looks = list(
            self._looks([picture for each in ahead if each not in waiting for picture in ahead[each]], allowed)
        )
        working = budget == 0 or (budget is not None and bool(looks))
        for sequence, pictures in ahead.items():
            unseen = next((each for each in sequence.pictures_ahead if not self._is_through(each)), None)
            if sequence in waiting or (working and not all(map(self._is_through, pictures))):
                sequence.blind_from = sequence.length
            else:
                sequence.blind_from = max(unseen.starts[0], sequence.length) if unseen else None
        return Viewing(dropped, looks) if dropped or looks else None

    def pastes(self, rows: dict[Sequence, int], drafts: dict[Sequence, int]) -> Iterator[Paste]:
        """For the rows of a step, before their sequences advance."""
        if not self._held:
            return
        offset = 0
        for sequence, count in rows.items():
            first, stop = sequence.length, sequence.length + count
            for picture in self._ahead(sequence, count, rooms=inf):
                for number, start in enumerate(picture.starts):
                    if (low := max(start, first)) < (high := min(start + picture.span, stop)):
                        source = number * picture.span + low - start
                        yield Paste(picture.digest, source, offset + low - first, high - low)
            offset += count + drafts.get(sequence, 0)

    def _ahead(self, sequence: Sequence, reach: int, rooms: float = 1) -> list[Picture]:
        """The pictures within so many tokens of where the sequence stands, as far as there is room for them."""
        found, tokens = [], 0
        for picture in sequence.pictures_ahead:
            tokens += picture.tokens
            if picture.starts[0] >= sequence.length + reach or tokens > rooms * max(1, self._room):
                break
            found.append(picture)
        return found

    def _has(self, picture: Picture) -> bool:
        return picture.digest in self._held or picture.digest in self._pixels

    def _is_through(self, picture: Picture) -> bool:
        return picture.digest in self._held and self._held[picture.digest].done == self._parts

    def _ask(self, prefilling: list[Sequence]) -> None:
        """Pixels are asked for a step early, since the server may have to decode them again."""
        asked, pixels = dict[bytes, set[int]](), {}
        for sequence in prefilling:
            request, wanted = sequence.request.id, []
            for digest in dict.fromkeys(each.digest for each in self._ahead(sequence, 2 * self._limits.step_tokens, 2)):
                if digest in self._pixels:
                    pixels[digest] = self._pixels[digest]
                elif digest not in self._held:
                    asked.setdefault(digest, set()).add(request)
                    wanted += [] if request in self._asked.get(digest, ()) else [digest]
            if wanted:
                self._wants.append(Update(request, wants=wanted))
        self._asked, self._pixels = asked, pixels

    def _looks(self, pictures: list[Picture], allowed: int | None) -> Iterator[Look]:
        """Only one picture is ever part of the way through, and none passes another that waits for room."""
        begun = [held.picture for held in self._held.values() if held.done < self._parts]
        vision, spent = self._limits.vision, 0
        for picture in *begun, *pictures:
            if self._is_through(picture):
                continue
            assert vision is not None
            each = part_operations(vision, picture.span, len(picture.starts)) / self._limits.token_operations
            each = max(_SLOWNESS * each, _LEAST_COST)
            parts = self._parts if allowed is None else max(int((allowed - spent) / each), allowed and not spent)
            new = picture.digest not in self._held
            if not parts or (new and picture.tokens + sum(x.picture.tokens for x in self._held.values()) > self._room):
                return
            held = self._held.setdefault(picture.digest, _Held(picture))
            parts = min(parts, self._parts - held.done)
            held.done, spent = held.done + parts, spent + (cost := ceil(parts * each))
            yield Look(picture, held.done, cost, self._pixels.pop(picture.digest) if new else NO_PIXELS)
            if held.done < self._parts:
                return
