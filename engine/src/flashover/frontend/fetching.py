"""Fetches the images and videos that requests name by URL, from the hosts that the server's owner has listed."""

import asyncio
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx

from flashover.frontend import request_limits
from flashover.spec.errors import InvalidRequest
from flashover.spec.naming import setting
from flashover.wire.media import FILE_BYTES

_AT_ONCE = 8
_HEADERS = {"User-Agent": "flashover", "Accept-Encoding": "identity"}  # so that the bytes which arrive are the file's


def fetch(urls: Sequence[str], domains: Collection[str]) -> dict[str, bytes | str]:
    """Return each URL's file, or a clause that says why there is none. The first are fetched first."""
    found: dict[str, bytes | str] = {}
    for url in urls:
        try:
            _checked(url, domains)
        except InvalidRequest as error:
            found[url] = str(error)
    if allowed := [url for url in urls if url not in found]:
        with ThreadPoolExecutor(1, "fetching") as thread:  # the caller's own may be running a loop, as in a notebook
            found |= thread.submit(asyncio.run, _Fetcher(domains).all(allowed)).result()
    return found


def is_listed(host: str, domains: Collection[str]) -> bool:
    host = host.lower().removesuffix(".")
    return any(host == name.strip("[]") or (name.startswith("*.") and host.endswith(name[1:])) for name in domains)


def _checked(text: str, domains: Collection[str], said: str = "its URL") -> httpx.URL:
    try:
        url = httpx.URL(text)
        host = url.raw_host.decode()
    except (httpx.InvalidURL, ValueError):
        raise InvalidRequest(f"{said} is not valid") from None
    if url.scheme not in ("http", "https") or not host:
        raise InvalidRequest(f"{said} starts with none of data:, https:// and http://, and local files are never read")
    if not is_listed(host, domains):
        raise InvalidRequest(f"{said} names the host {host[:100]}, which is not in {setting('allowed_media_domains')}")
    return url


class _Fetcher:
    """All of one request's files share a deadline and a number of bytes."""

    def __init__(self, domains: Collection[str]) -> None:
        self._domains, self._turns, self._bytes = domains, asyncio.Semaphore(_AT_ONCE), 0

    async def all(self, urls: list[str]) -> dict[str, bytes | str]:
        async with httpx.AsyncClient(headers=_HEADERS, timeout=None) as client:
            return dict(zip(urls, await asyncio.gather(*(self._one(client, url) for url in urls)), strict=True))

    async def _one(self, client: httpx.AsyncClient, url: str) -> bytes | str:
        try:
            async with asyncio.timeout(request_limits.FETCH_SECONDS), self._turns:
                return await self._follow(client, url)
        except InvalidRequest as error:
            return str(error)
        except TimeoutError:
            return f"it did not arrive within {request_limits.FETCH_SECONDS:.0f} seconds"
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError, ExceptionGroup) as error:
            return f"fetching it failed with {type(error).__name__}"

    async def _follow(self, client: httpx.AsyncClient, text: str) -> bytes:
        url = _checked(text, self._domains)
        for _ in range(1 + request_limits.REDIRECTS):
            async with client.stream("GET", url) as response:
                if response.next_request is None:
                    return await self._read(response)
                url = _checked(str(response.next_request.url), self._domains, "the URL that it redirects to")
        raise InvalidRequest(f"its URL redirects more than {request_limits.REDIRECTS} times")

    async def _read(self, response: httpx.Response) -> bytes:
        if response.status_code != 200:
            raise InvalidRequest(f"its host answered with the status {response.status_code}")
        check_size(int(response.headers.get("content-length", 0)))
        data = bytearray()
        async for chunk in response.aiter_raw():
            data += chunk
            self._bytes += len(chunk)
            check_size(len(data))
            if self._bytes > request_limits.FETCHED_BYTES:
                raise InvalidRequest(f"the request's files have more than {request_limits.FETCHED_BYTES >> 20} MiB")
        return bytes(data)


def check_size(size: int) -> None:
    if size > FILE_BYTES:
        raise InvalidRequest(f"it is larger than {FILE_BYTES >> 20} MiB")
