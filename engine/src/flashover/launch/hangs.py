"""Tells a hang from slow work. Times come from the watcher's `Clock`."""

from pathlib import Path

from flashover.wire.health import INTERVAL, SILENCE, Effort

_WORK = 20  # hundredths of a second of CPU time; threads that only wait for the lock take less in a whole silence


class Vitals:
    """One process. A library call that keeps the interpreter's lock stops its pulse, so the kernel is asked too."""

    def __init__(self, pid: int, now: float) -> None:
        self._stat = Path(f"/proc/{pid}/stat")
        self.hear(now)

    def hear(self, now: float) -> None:
        self._heard = self._alive = now
        self._mark: tuple[int, int] | None = None  # CPU time and reads from disk, when it last showed life in silence

    def works_in_silence(self, now: float, loading: bool) -> bool:
        if now - self._heard < 4 * INTERVAL:
            return False
        try:
            state, *figures = self._stat.read_bytes().rpartition(b")")[2].split()
        except (OSError, ValueError):
            return False
        used, reads = int(figures[10]) + int(figures[11]), int(figures[8])
        self._mark = self._mark or (used, reads)
        held_up = state == b"R" or (loading and state == b"D")  # by a busy CPU, or by a disk
        if working := held_up or used >= self._mark[0] + _WORK or reads > self._mark[1]:
            self._alive, self._mark = now, (used, reads)
        return working

    def hung(self, now: float) -> bool:
        return now - self._alive > SILENCE


class Stalls:
    """The whole engine. Ranks wait for each other, so progress anywhere excuses all of them."""

    def __init__(self) -> None:
        self._efforts: dict[int, Effort] = {}
        self._moved = 0.0

    def advance(self, now: float) -> None:
        self._moved = now

    def record(self, effort: Effort, now: float) -> None:
        if not self._patience() or effort.advanced:
            self._moved = now
        self._efforts[effort.rank] = effort

    def culprit(self, now: float) -> tuple[int, float] | None:
        """Return the rank that holds up the others, and how long it was given."""
        if not 0 < (patience := self._patience()) < now - self._moved:
            return None
        busy = (effort for effort in self._efforts.values() if effort.patience)
        return min((effort.finished, effort.waiting, effort.rank) for effort in busy)[-1], patience

    def _patience(self) -> float:
        return max((effort.patience for effort in self._efforts.values()), default=0.0)
