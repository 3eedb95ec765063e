"""Fills a node's claim: from another node as far as that works, and from the origin for whatever is then missing."""

import logging
from collections.abc import Callable
from pathlib import Path

from flashover.spec.errors import FlashoverError
from flashover_operator.jobs.download import DiskFull, Download, Origin

log = logging.getLogger("flashover_operator")


def fetch(
    origin: Callable[[], Origin],
    lender: Callable[[], Origin] | None,
    folder: Path,
    host: str,
    port: int,
    quant: str = "",
) -> int:
    """Return the checkpoint's size. Progress is reported at the host and the port."""
    if lender:
        try:
            return _run(Download(lender(), folder, quant), host, port)
        except DiskFull:
            raise
        except FlashoverError as error:
            log.warning("The copy from another node is given up, and the rest is downloaded. %s", error)
    return _run(Download(origin(), folder, quant), host, port)


def _run(work: Download, host: str, port: int) -> int:
    with work.report(host, port) as server:
        try:
            work.run()
        finally:
            server.shutdown()
    return work.total
