"""What makes two prefixes the same. The prefix cache sees only these hashes, in memory and on disk."""

from array import array
from bisect import bisect_left
from hashlib import blake2b

from flashover.wire.requests import Request

_NOBODY = bytes(16)


class HashedPrompt:
    """A prompt, with a link for each page: a hash of the salt and of all that comes before the page.

    Whatever reaches past the part that is common to all users also has the user's name in its hash.
    """

    def __init__(self, request: Request, page_size: int) -> None:
        self.length, self._page_size, self._common = len(request.prompt), page_size, request.common
        self._tokens = array("i", request.prompt)
        self._user = _digest(request.user.encode()) if request.user else _NOBODY
        self._spans: dict[int, list[tuple[int, bytes]]] = {}  # where pictures' spans start, and of which, by page
        for picture in request.pictures:
            for start in picture.starts:
                self._spans.setdefault(start // page_size, []).append((start, picture.digest))
        self.links = [_digest(request.salt.encode())]
        self._link()

    def extend(self, generated: list[int]) -> None:
        """Take in the whole answer so far, so that its prefixes have hashes too."""
        self._tokens[self.length :] = array("i", generated)
        self._link()

    def key(self, length: int) -> bytes:
        """What stands for the first `length` tokens."""
        return self._hash(length // self._page_size, length)

    def shared_with(self, other: "HashedPrompt") -> int:
        """The tokens in the whole pages that both begin with."""
        both = range(1, min(len(other.links), len(self.links)))
        return bisect_left(both, True, key=lambda page: other.links[page] != self.links[page]) * self._page_size

    def _link(self) -> None:
        for page in range(len(self.links) - 1, len(self._tokens) // self._page_size):
            self.links.append(self._hash(page, (page + 1) * self._page_size))

    def _hash(self, page: int, end: int) -> bytes:
        """Anything else that the model reads at these positions must enter here."""
        owner = self._user if end > self._common else _NOBODY
        for start, picture in self._spans.get(page, ()):
            owner = _digest(owner + start.to_bytes(4) + picture) if start < end else owner
        return _digest(self.links[page] + owner + self._tokens[page * self._page_size : end].tobytes())


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()
