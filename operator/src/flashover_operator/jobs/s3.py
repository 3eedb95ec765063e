"""A checkpoint in S3, or in storage that speaks its protocol."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from flashover.checkpoint.backoff import Backoff
from flashover.checkpoint.gguf.finding import split_location
from flashover.spec.errors import CheckpointError
from flashover_operator.api.names import digest
from flashover_operator.jobs import checksums
from flashover_operator.jobs.download import needed_files

SUMS = "SHA256SUMS"
_CHUNK = 1 << 20  # bytes
_MOST_OBJECTS = 20_000
_BROKEN_OFF = (exceptions.HTTPClientError, exceptions.IncompleteReadError)
_REMEDIES = {
    "NoSuchBucket": "Correct s3.url, or s3.endpoint.",
    "AccessDenied": "Give s3.credentialsSecret a key that may list the bucket and read its objects.",
    "InvalidAccessKeyId": "Correct AWS_ACCESS_KEY_ID in s3.credentialsSecret.",
    "SignatureDoesNotMatch": "Correct AWS_SECRET_ACCESS_KEY in s3.credentialsSecret.",
    "AuthorizationHeaderMalformed": "Correct s3.region.",
    "PermanentRedirect": "Correct s3.region.",
}
_CHANGED = "Put the files back, or change model.revision to take them as they are now."


class Bucket:
    """The objects under one prefix, as they were when it was listed. Credentials come from AWS's usual places."""

    advice = f"If the store's ETags are not MD5 sums, put the output of sha256sum beside the files, as {SUMS}."

    def __init__(self, url: str, endpoint: str | None = None, region: str | None = None) -> None:
        self.origin, self._quant = split_location(url)
        self._bucket, _, prefix = self.origin.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.rstrip('/')}/" if prefix else ""
        with self._explained("Listing"):
            self._client = _client(endpoint, region)
            self._objects = self._list()

    def names(self) -> list[str]:
        return sorted(name for name in self._objects if "/" not in name)

    def paths(self, depth: int) -> list[str]:
        return sorted(self._objects)

    def size(self, name: str) -> int | None:
        return self._objects[name]["Size"] if name in self._objects else None

    def read(self, name: str, start: int, length: int) -> bytes:
        return b"".join(self.stream(name, start, length))

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]:
        """botocore retries a request. A reply that breaks off is asked for again here, from its first missing byte."""
        end, backoff = min(start + length, self._objects[name]["Size"]), Backoff(f"Reading {name} of {self.origin}")
        with self._explained(f"Reading {name} of"):
            while start < end:
                reply = self._client.get_object(**self._address(name), Range=f"bytes={start}-{end - 1}")
                try:
                    with closing(reply["Body"]) as body:
                        for piece in body.iter_chunks(_CHUNK):
                            start += len(piece)
                            backoff.advance()
                            yield piece
                except _BROKEN_OFF as error:
                    backoff.wait(ConnectionError(str(error)))

    @cached_property
    def revision(self) -> str:
        """A bucket has no commits, so this stands for one. It changes when any file that serving needs does."""
        return digest([(name, self._objects[name]["Size"], self._etag(name)) for name in self._needed], length=40)

    @cached_property
    def checksums(self) -> dict[str, str]:
        text = self.read(SUMS, 0, _CHUNK).decode(errors="replace") if SUMS in self._objects else ""
        lines = re.findall(r"^([0-9a-fA-F]{64}) [ *](?:\./)?(.+?)\r?$", text, re.MULTILINE)
        given = {name: value.lower() for value, name in lines}
        with self._explained("Reading the checksums of"):
            return {name: found for name in self._needed if (found := given.get(name) or self._from_etag(name))}

    def pinned_to(self, revision: str) -> "Bucket":
        """Two nodes must never get different weights under one name."""
        if self.revision != revision:
            raise CheckpointError(f"The files in {self.origin} have changed since they were inspected. {_CHANGED}")
        return self

    @cached_property
    def _needed(self) -> list[str]:
        return sorted(needed_files(self, self._quant))

    def _list(self) -> dict[str, Any]:
        limit = {"MaxItems": _MOST_OBJECTS + 1}
        pages = self._client.get_paginator("list_objects_v2")
        listed = pages.paginate(Bucket=self._bucket, Prefix=self._prefix, PaginationConfig=limit)
        found = {each["Key"].removeprefix(self._prefix): each for page in listed for each in page.get("Contents", [])}
        if len(found) > _MOST_OBJECTS:
            raise CheckpointError(
                f"{self.origin} has over {_MOST_OBJECTS:,} objects. Name the checkpoint's own folder."
            )
        return found

    def _etag(self, name: str) -> str:
        return self._objects[name]["ETag"].strip('"')

    def _address(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name, "IfMatch": self._objects[name]["ETag"]}

    def _from_etag(self, name: str) -> str | None:
        """An ETag is of no use as a checksum under a KMS key, in a directory bucket, or with parts of uneven size."""
        etag, size = self._etag(name).lower(), self._objects[name]["Size"]
        if not (form := re.fullmatch(r"[0-9a-f]{32}(?:-([1-9][0-9]*))?", etag)) or self._bucket.endswith("--x-s3"):
            return None
        if self._client.head_object(**self._address(name)).get("ServerSideEncryption", "AES256") != "AES256":
            return None
        if (parts := int(form[1] or 1)) == 1:
            return checksums.of_etag(etag, size)
        try:
            first, last = (
                self._client.head_object(**self._address(name), PartNumber=at)["ContentLength"] for at in (1, parts)
            )
        except exceptions.ClientError:  # not every store tells the sizes of parts
            return None
        return checksums.of_etag(etag, first) if first * (parts - 1) + last == size else None

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            code, words = (error.response.get("Error", {}).get(key, "") for key in ("Code", "Message"))
            changed = code in ("PreconditionFailed", "412", "NoSuchKey")
            remedy = f"It has changed. {_CHANGED}" if changed else _REMEDIES.get(code, "Check model.s3 and the store.")
            raise CheckpointError(f"{action} {self.origin} failed with {code}: {words.rstrip('.')}. {remedy}") from None
        except (exceptions.BotoCoreError, ConnectionError, ValueError) as error:
            raise CheckpointError(
                f"{action} {self.origin} failed: {str(error).rstrip('.')}. Check s3.endpoint, s3.credentialsSecret and "
                "the network. SSL_CERT_FILE in env names a private CA."
            ) from None


def _client(endpoint: str | None, region: str | None) -> Any:
    """Without any credentials, requests go unsigned, which a public bucket accepts."""
    session = botocore.session.get_session()
    config = Config(
        signature_version="s3v4" if session.get_credentials() else UNSIGNED,
        connect_timeout=10,
        read_timeout=30,
        retries={"mode": "standard"},
    )
    return session.create_client("s3", endpoint_url=endpoint, region_name=region, config=config)
