"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


def overlap(text: str, markers: Sequence[str]) -> int:
    """Return the length of the longest end of `text` that could grow into one of the markers."""
    longest = 0
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


class StopStrings:
    """Passes on the text before the first stop string to be completed, and never a part of that string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.armed = True  # until then, text passes unsearched
        self.match: str | None = None

    @property
    def found(self) -> bool:
        return self.match is not None

    def feed(self, piece: str) -> str:
        if not (self._stops and self.armed):
            return piece
        text = self._held + piece
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.match, self._held = text[start:end], ""
            return text[:start]
        safe = len(text) - overlap(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held
