"""A checkpoint that another node lends. The lender is trusted for no byte that a checksum does not confirm."""

import hmac
import http.client
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from urllib.parse import quote

from flashover.spec.errors import CheckpointError
from flashover_operator.jobs.download import Origin
from flashover_operator.jobs.lending import SIGNATURE, Proofs
from flashover_operator.jobs.receipt import Receipt

WAITS = (1, 2, 4, 8)  # seconds; a new pod may need a moment before network policies admit it
_TIMEOUT = 20  # seconds
_CHUNK, _LONGEST_RECEIPT = 1 << 20, 8 << 20  # bytes
_BROKEN = (OSError, http.client.HTTPException)


class Borrowed:
    """The checksums are those of the lender's receipt, so the origin is not needed.

    A folder that was downloaded without a receipt has the origin's checksums, and files that have none come from there.
    """

    advice = "That node's disk may be failing."

    def __init__(self, address: str, port: int, proofs: Proofs, revision: str, origin: Callable[[], Origin]) -> None:
        self.origin, self.revision = f"the copy at {address}", revision
        self._address, self._port, self._proofs = address, port, proofs
        if found := self._receipt():
            self._outside = None
            self._sizes = {name: entry.size for name, entry in found.files.items()}
            self.checksums = {name: entry.sha256 for name, entry in found.files.items()}
        else:
            self._outside = origin()
            self.checksums = self._outside.checksums

    def names(self) -> list[str]:
        return self._outside.names() if self._outside else sorted(name for name in self._sizes if "/" not in name)

    def paths(self, depth: int) -> list[str]:
        return self._outside.paths(depth) if self._outside else sorted(self._sizes)

    def size(self, name: str) -> int | None:
        return self._outside.size(name) if self._outside else self._sizes.get(name)

    def read(self, name: str, start: int, length: int) -> bytes:
        return b"".join(self.stream(name, start, length))

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]:
        if self._outside and name not in self.checksums:
            yield from self._outside.stream(name, start, length)
            return
        end, failures = min(start + length, self.size(name) or 0), 0
        while start < end:
            try:
                with self._get(f"/files/{quote(name)}", 206, Range=f"bytes={start}-{end - 1}") as reply:
                    while start < end:
                        if not (piece := reply.read(min(_CHUNK, end - start))):
                            raise ConnectionError("the reply ended early")
                        start, failures = start + len(piece), 0
                        yield piece
            except _BROKEN as error:
                self._wait(failures, error)
                failures += 1

    def _receipt(self) -> Receipt | None:
        failures = 0
        while True:
            try:
                with self._get("/receipt", 200) as reply:
                    data, signature = reply.read(_LONGEST_RECEIPT), reply.getheader(SIGNATURE, "")
                break
            except _BROKEN as error:
                self._wait(failures, error)
                failures += 1
        if not hmac.compare_digest(signature.encode(), self._proofs.signature(data).encode()):
            raise CheckpointError(f"What answers at {self._address} does not have this resource's link secret.")
        if (found := Receipt.parse(data)) and found.revision != self.revision:
            raise CheckpointError(f"{self._address} has the revision {found.revision}, and not {self.revision}.")
        return found

    @contextmanager
    def _get(self, path: str, status: int, **headers: str) -> Iterator[http.client.HTTPResponse]:
        """This client follows no redirect and uses no proxy, so the request stays inside the cluster."""
        with closing(http.client.HTTPConnection(self._address, self._port, timeout=_TIMEOUT)) as connection:
            connection.request(
                "GET", path, headers=headers | {"Authorization": self._proofs.authorization(self._address)}
            )
            with connection.getresponse() as reply:
                if reply.status != status:
                    raise CheckpointError(f"{self._address} answered {reply.status} for {path}.")
                yield reply

    def _wait(self, failures: int, error: Exception) -> None:
        if failures == len(WAITS):
            raise CheckpointError(f"{self._address} cannot be reached: {error}.") from None
        time.sleep(WAITS[failures])
