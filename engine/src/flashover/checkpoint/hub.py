"""A checkpoint on the Hugging Face Hub. Importing this module imports huggingface_hub, which is slow."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors, utils

from flashover.checkpoint.backoff import Backoff
from flashover.checkpoint.files import Files, Folder
from flashover.checkpoint.gguf.finding import SUFFIX, choose_model, read_model
from flashover.checkpoint.safetensors import INDEX, read_headers
from flashover.spec.errors import CheckpointError
from flashover.spec.settings import NEWEST, HubOptions

log = logging.getLogger(__name__)

_TEXT_FILES = (
    *("config.json", "generation_config.json", INDEX),
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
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
    """The files of one commit, read by range requests unless the cache has them."""

    def __init__(
        self,
        name: str,
        revision: str,
        sizes: dict[str, int],
        checksums: dict[str, str] | None = None,
        asked: HubOptions = NEWEST,
    ) -> None:
        self.origin, self.revision, self._sizes, self._asked = name, revision, sizes, asked
        self.checksums = checksums or {}  # SHA-256, which the Hub has for its large files

    def names(self) -> list[str]:
        return sorted(name for name in self._sizes if "/" not in name)

    def paths(self, depth: int) -> list[str]:
        return sorted(self._sizes)

    def size(self, name: str) -> int | None:
        return self._sizes.get(name)

    def read(self, name: str, start: int, length: int) -> bytes:
        if cached := self._cached(name):
            return Folder(cached.parent).read(cached.name, start, length)
        return b"".join(self.stream(name, start, length))

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]:
        """Yield these bytes of a file. After a failure that passes, go on from the first that has not come."""
        action, end = f"Reading {name} of {self.origin}", start + length
        backoff = Backoff(action)
        with _explained(self.origin, action):
            while start < end:
                try:
                    for piece in self._request(name, start, end - start):
                        start += len(piece)
                        backoff.advance()
                        yield piece
                except Exception as error:
                    backoff.wait(error)

    def download(self, weight_files: Iterable[str]) -> Path:
        """Fetch these files and the small ones that serving needs, and return their folder in the cache."""
        action, names = f"The download of {self.origin}", needed(self, weight_files)
        backoff, absent = Backoff(action), len(names)
        with _explained(self.origin, action):
            while True:
                try:
                    folder = huggingface_hub.snapshot_download(
                        self.origin, revision=self.revision, allow_patterns=names, cache_dir=self._asked.download_dir
                    )
                    if not self._absent(names):
                        _mark_as_newest(Path(folder), self._asked.revision or "main")
                        return Path(folder)
                    # The library returns whatever the cache has when its own listing of the files fails.
                    raise ConnectionError("the Hub did not list the files")
                except Exception as error:
                    before, absent = absent, self._absent(names)
                    if absent < before:
                        backoff.advance()
                    backoff.wait(error)

    def _cached(self, name: str) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(self.origin, name, self._asked.download_dir, self.revision)
        return Path(path) if isinstance(path, str) else None

    def _absent(self, names: list[str]) -> int:
        return sum(self._cached(name) is None for name in names)

    def _request(self, name: str, start: int, length: int) -> Iterator[bytes]:
        url = huggingface_hub.hf_hub_url(self.origin, name, revision=self.revision)
        headers = utils.build_hf_headers() | {
            "Range": f"bytes={start}-{start + length - 1}",
            "Accept-Encoding": "identity",
        }
        with utils.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT) as reply:
            utils.hf_raise_for_status(reply)
            skip = 0 if reply.status_code == 206 else start  # a mirror may ignore the range and send the whole file
            for chunk in reply.iter_bytes():
                piece, skip = chunk[skip : skip + length], max(0, skip - len(chunk))
                if piece:
                    yield piece
                if (length := length - len(piece)) == 0:
                    return
        raise ConnectionError(f"the reply ended {length:,} bytes early")


def needed(files: Files, weight_files: Iterable[str]) -> list[str]:
    """A GGUF holds its own configuration, tokenizer and template."""
    names = list(weight_files)
    alone = any(name.lower().endswith(SUFFIX) for name in names)
    return names if alone else [*names, *(name for name in _TEXT_FILES if files.size(name) is not None)]


def at_revision(name: str, revision: str | None = None, download_dir: str | None = None) -> Repository:
    """Pin a branch, a tag or a commit. Left out, it is the newest."""
    backoff = Backoff(_looking(name), reached=False)
    with _explained(name, _looking(name)):
        while True:
            try:
                return _look_up(name, HubOptions(revision, download_dir))
            except Exception as error:
                backoff.wait(error)


def find(name: str, asked: HubOptions = NEWEST, quant: str = "") -> Repository | Folder:
    """Return the commit that is asked for or, when the Hub cannot give it at once, a whole copy in the cache."""
    try:
        with _explained(name, _looking(name)):
            return _look_up(name, asked)
    except CheckpointError as error:
        if (cached := _whole_copy(name, asked, quant)) is not None:
            if not constants.HF_HUB_OFFLINE:
                log.warning("Using the copy of %s in the cache. %s", name, error)
            return cached
    return at_revision(name, asked.revision, asked.download_dir)


def _looking(name: str) -> str:
    return f"Looking for {name} on Hugging Face"


def _look_up(name: str, asked: HubOptions) -> Repository:
    info = huggingface_hub.HfApi().model_info(name, revision=asked.revision, files_metadata=True, timeout=_TIMEOUT)
    files = info.siblings or []
    checksums = {file.rfilename: file.lfs.sha256 for file in files if file.lfs}
    sizes = {file.rfilename: file.size or 0 for file in files}
    return Repository(name, info.sha or asked.revision or "main", sizes, checksums, asked)


def _whole_copy(name: str, asked: HubOptions, quant: str) -> Folder | None:
    """Another program may have fetched only the configuration, or been stopped part of the way."""
    storage = Path(asked.download_dir or constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").expanduser()
    revision = asked.revision or "main"
    with suppress(OSError):
        revision = (storage / "refs" / revision).read_text().strip()
    with suppress(CheckpointError):
        if first := choose_model(folder := Folder(storage / "snapshots" / revision), quant):
            read_model(folder, first)
        else:
            read_headers(folder, skim=True)
        return folder if first or folder.size("config.json") is not None else None
    return None


def _mark_as_newest(snapshot: Path, revision: str) -> None:
    """Point the cache's record of a branch or a tag at a whole snapshot, so that a start without the Hub finds it.

    The library does that only for a download by branch, which could fetch a later commit than the one validated.
    """
    if revision == snapshot.name:
        return
    storage = snapshot.parents[1]
    with suppress(OSError):  # the cache may be read-only
        (record := storage / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
        (draft := storage / f"ref.{os.urandom(8).hex()}").write_text(snapshot.name)
        draft.replace(record)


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
            f"{name} is neither a folder here nor whole in the Hugging Face cache. Unset HF_HUB_OFFLINE to download it."
        ) from None
    except Exception as error:  # the HTTP client, and so the base of its errors, differs between releases
        raise CheckpointError(
            f"{action} failed: {error}. Check the network and the disk, or name a folder that holds the checkpoint."
        ) from None
