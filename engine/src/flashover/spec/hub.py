"""A checkpoint on the Hugging Face Hub. Importing this module imports huggingface_hub, which is slow."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors, utils

from flashover.spec.errors import CheckpointError
from flashover.spec.files import Files, Folder
from flashover.spec.headers import INDEX

log = logging.getLogger(__name__)

_TEXT_FILES = (
    *("config.json", "generation_config.json", INDEX),
    *(
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "chat_template.json",
    ),
)
_TIMEOUT = 30  # seconds


class Repository:
    """The files of one revision, read by range requests unless the cache has them."""

    def __init__(
        self, name: str, revision: str, sizes: dict[str, int], checksums: dict[str, str] | None = None
    ) -> None:
        self.origin, self.revision, self._sizes = name, revision, sizes
        self.checksums = checksums or {}  # SHA-256, which the Hub has for its large files

    def names(self) -> list[str]:
        return sorted(name for name in self._sizes if "/" not in name)

    def size(self, name: str) -> int | None:
        return self._sizes.get(name)

    def read(self, name: str, start: int, length: int) -> bytes:
        cached = huggingface_hub.try_to_load_from_cache(self.origin, name, revision=self.revision)
        if isinstance(cached, str):
            return Folder(Path(cached).parent).read(Path(cached).name, start, length)
        return b"".join(self.stream(name, start, length))

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]:
        if length <= 0:
            return
        url = huggingface_hub.hf_hub_url(self.origin, name, revision=self.revision)
        headers = utils.build_hf_headers() | {
            "Range": f"bytes={start}-{start + length - 1}",
            "Accept-Encoding": "identity",
        }
        with (
            _explained(self.origin, f"Reading {name} of {self.origin}"),
            utils.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT) as reply,
        ):
            utils.hf_raise_for_status(reply)
            skip = 0 if reply.status_code == 206 else start  # a mirror may ignore the range and send the whole file
            for chunk in reply.iter_bytes():
                piece, skip = chunk[skip : skip + length], max(0, skip - len(chunk))
                yield piece
                if (length := length - len(piece)) == 0:
                    break

    def download(self, weight_files: Iterable[str]) -> Path:
        """Fetch these files and the small ones that serving needs, and return their folder in the cache."""
        with _explained(self.origin, f"The download of {self.origin}"):
            return Path(huggingface_hub.snapshot_download(self.origin, allow_patterns=needed(self, weight_files)))


def needed(files: Files, weight_files: Iterable[str]) -> list[str]:
    return [*weight_files, *(name for name in _TEXT_FILES if files.size(name) is not None)]


def at_revision(name: str, revision: str | None = None) -> Repository:
    """Pin a branch, a tag or a commit. Left out, it is the newest."""
    with _explained(name, f"Looking for {name} on Hugging Face"):
        info = huggingface_hub.HfApi().model_info(name, revision=revision, files_metadata=True, timeout=_TIMEOUT)
    files = info.siblings or []
    checksums = {file.rfilename: file.lfs.sha256 for file in files if file.lfs}
    return Repository(
        name, info.sha or revision or "main", {file.rfilename: file.size or 0 for file in files}, checksums
    )


def find(name: str) -> Repository | Folder:
    """Return the repository's newest revision or, when the Hub cannot give it, the copy in the cache."""
    try:
        return at_revision(name)
    except CheckpointError as error:
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
        if not isinstance(cached, str):
            raise
        if not constants.HF_HUB_OFFLINE:
            log.warning("Using the copy of %s in the cache. %s", name, error)
        return Folder(Path(cached).parent)


@contextmanager
def _explained(name: str, action: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise CheckpointError(f"{name} is gated. Accept its terms on Hugging Face, and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{name} has no such revision. Name one of its branches, tags or commits.") from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(
            f"{name} is neither a folder here nor a model on Hugging Face. "
            "Check the spelling, and set HF_TOKEN if the model is private."
        ) from None
    except errors.OfflineModeIsEnabled:
        raise CheckpointError(
            f"{name} is neither a folder here nor in the Hugging Face cache. Unset HF_HUB_OFFLINE to download it."
        ) from None
    except Exception as error:  # the HTTP client, and so the base of its errors, differs between releases
        raise CheckpointError(
            f"{action} failed: {error}. Check the network and the disk, or name a folder that holds the checkpoint."
        ) from None
