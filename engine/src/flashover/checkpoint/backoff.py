"""Waits out the failures of a request to the Hub that pass: rate limits, server errors and lost connections."""

import logging
import random
import re
import time
from collections.abc import Iterator
from typing import Any

log = logging.getLogger(__name__)

WAITS = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60)  # seconds; together they span one of the Hub's five-minute rate windows
_LONGEST_ASKED = 600  # seconds that a server may have us wait at a time
# Releases of huggingface_hub use different HTTP clients, whose errors share these names but no base class.
_LOST = {"TimeoutException", "NetworkError", "RemoteProtocolError", "ConnectionError"}


class Backoff:
    """Counts one operation's failures in a row."""

    def __init__(self, action: str, reached: bool = True) -> None:
        """Until the Hub has been `reached`, there may be no network at all, and that is reported within seconds."""
        self._action, self._reached, self._failures = action, reached, 0

    def advance(self) -> None:
        """Note progress, so that a long download survives any number of separate failures."""
        self._failures = 0

    def wait(self, error: Exception) -> None:
        """Return when it is time to try again. Raise the error if it will not pass, or has lasted too long."""
        replies = (getattr(cause, "response", None) for cause in _causes(error))
        if (reply := next((each for each in replies if each is not None), None)) is not None:
            passing, self._reached = reply.status_code in (408, 429) or reply.status_code >= 500, True
            reason, asked = f"status {reply.status_code}", _asked_wait(reply)
        else:
            kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
            passing = bool(kinds & _LOST) and "OfflineModeIsEnabled" not in kinds  # which is a ConnectionError too
            reason, asked = str(error) or type(error).__name__, 0
        if not passing or self._failures >= (len(WAITS) if self._reached else 2):
            raise error
        # The random part keeps the threads that failed together from all returning together.
        seconds = min(asked, _LONGEST_ASKED) + WAITS[self._failures] * random.uniform(1, 1.25)
        self._failures += 1
        log.warning("%s was interrupted (%s). Trying again in %.0f s.", self._action, reason, seconds)
        time.sleep(seconds)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _asked_wait(reply: Any) -> int:
    """The Hub names the end of its window in a RateLimit header, and mirrors and proxies use Retry-After."""
    if (after := reply.headers.get("Retry-After", "").strip()).isdecimal():
        return int(after)
    window = re.search(r"\br=0\s*;\s*t=([0-9]+)", reply.headers.get("RateLimit", ""))  # no requests left, for t seconds
    return int(window[1]) if window else 0
