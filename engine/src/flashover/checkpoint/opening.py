"""From a MODEL string to a validated checkpoint, by its configuration and headers alone."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flashover.checkpoint import synthetic
from flashover.checkpoint.config.fields import Fields
from flashover.checkpoint.config.overrides import Overrides, apply_overrides
from flashover.checkpoint.config.text import parse_config, text_fields
from flashover.checkpoint.files import Files, Folder, read_json
from flashover.checkpoint.gguf import inventory as gguf_inventory
from flashover.checkpoint.gguf.finding import SUFFIX, choose_model, is_quant, read_model
from flashover.checkpoint.gguf.keys import model_config, sampling_defaults
from flashover.checkpoint.gguf.texts import Texts
from flashover.checkpoint.inventory import Inventory, take_inventory
from flashover.spec.census import Census
from flashover.spec.config import ModelConfig
from flashover.spec.errors import CheckpointError
from flashover.spec.settings import NEWEST, HubOptions

if TYPE_CHECKING:
    from flashover.checkpoint.hub import Repository

log = logging.getLogger(__name__)

DEMO = Path(__file__).parents[1] / "demo"

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_ADDRESS = re.compile(  # as a browser, Ollama or Hugging Face's own tools spell a model
    rf"(?:hf://|(?:https?://)?(?:hf|huggingface)\.co/)({_HUB_NAME.pattern})"
    r"(?:(?::|/(?:blob|resolve|tree)/[^/]+/?|/)([^?]*))?(?:\?.*)?",
    re.ASCII,
)
_Change = Callable[[dict[str, Any]], dict[str, Any]]  # from the files' own configuration to the one that is used


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    location: str  # what `reopen_checkpoint` takes: a resolved folder or GGUF file, or a synthetic name
    folder: Path | None  # None when synthetic, or left on the Hub
    raw_config: dict[str, Any]  # config.json, after overrides
    config: ModelConfig
    census: Census
    generation: dict[str, Any]  # generation_config.json, or empty
    stop_tokens: frozenset[int]
    inventory: Inventory | None = field(repr=False)  # None when synthetic
    texts: Files | None = field(default=None, repr=False, compare=False)  # with the tokenizer and the template

    @property
    def has_vision(self) -> bool:
        return self.census.vision is not None

    @property
    def has_mtp(self) -> bool:
        return self.census.mtp is not None

    def special_tokens(self) -> frozenset[int]:
        """Those that end an answer, and those that the tokenizer adds to its vocabulary."""
        tokenizer = self.texts and read_json(self.texts, "tokenizer.json")
        return self.stop_tokens | {token["id"] for token in (tokenizer or {}).get("added_tokens", ())}


def open_checkpoint(
    model: str, hf_overrides: Overrides = None, hub: HubOptions = NEWEST, *, download: bool = True
) -> Checkpoint:
    """Open a folder, a GGUF file, a Hugging Face name, `demo` or `synthetic:FORMAT`.

    A folder or a name may end in `:QUANT`, or in `:` and a file's path, which chooses among its GGUF models.

    A model on the Hub is validated there before it is fetched. Without `download` it stays there, which is
    enough to inspect it.
    """
    model = os.fspath(model)
    if model.startswith(synthetic.PREFIX):
        return _synthetic(model, apply_overrides(synthetic.synthetic_config(), hf_overrides))
    files, wanted = _find(model, hub)
    checkpoint = open_files(model, files, wanted, hf_overrides)
    if download and not isinstance(files, Folder) and checkpoint.inventory is not None:
        folder = files.download(checkpoint.inventory.files)
        return replace(
            reopen_checkpoint(_location(folder, choose_model(files, wanted)), checkpoint.raw_config), name=model
        )
    return checkpoint


def read_census(model: str, hf_overrides: Overrides = None, hub: HubOptions = NEWEST) -> Census:
    """What a plan needs, in a fraction of the time: of 300,000 tensors, nearly all are like another expert's."""
    if not model.startswith(synthetic.PREFIX):
        with suppress(CheckpointError):  # the full reading knows whether this is a fault, and which
            return open_files(model, *_find(model, hub), hf_overrides, skim=True).census
    return open_checkpoint(model, hf_overrides, hub, download=False).census


def reopen_checkpoint(location: str, raw_config: dict[str, Any]) -> Checkpoint:
    """Open in another process what `open_checkpoint` returned, with no network and no second round of overrides."""
    if location.startswith(synthetic.PREFIX):
        return _synthetic(location, raw_config)
    return _validate(location, *find_locally(location), lambda _: raw_config)


def open_files(
    name: str, files: Files, wanted: str = "", hf_overrides: Overrides = None, skim: bool = False
) -> Checkpoint:
    return _validate(name, files, wanted, lambda original: apply_overrides(original, hf_overrides), skim)


def find_locally(model: str) -> tuple[Folder, str]:
    """Return a folder, and what names the wanted GGUF model in it, if anything does."""
    path = DEMO if model == "demo" else Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        return _within(Folder(path.resolve()), "")
    if path.name.lower().endswith(SUFFIX) and os.path.lexists(path):
        # A cache's file is a link to a blob, and the other parts are beside the link.
        return _within(Folder(path.parent.resolve()), path.name)
    if os.path.isfile(path):
        raise CheckpointError(
            f"{model} is a file. Name a .gguf file, or the folder that holds config.json and the .safetensors files."
        )
    before, _, wanted = os.path.expanduser(model).rpartition(":")
    if before and os.path.isdir(before):
        return _within(Folder(Path(before).resolve()), wanted)
    if address := _HUB_ADDRESS.fullmatch(model):
        name = address[1] + (f":{address[2]}" if address[2] else "")
        raise CheckpointError(f"There is no file or folder {model!r}. If it is on Hugging Face, name it as {name}.")
    raise CheckpointError(
        f"There is no {'file' if model.lower().endswith(SUFFIX) else 'folder'} {model!r}. Name a checkpoint's folder, "
        "a .gguf file, a Hugging Face model such as Qwen/Qwen3.8-Flash-Next-FP8, demo, or synthetic:nvfp4."
    )


def _within(folder: Folder, wanted: str) -> tuple[Folder, str]:
    """A repository's folder for one quant has its MTP and mmproj files above it."""
    name = folder.path.name
    first = choose_model(folder, wanted) if is_quant(name) else None
    if first and "/" not in first and f"-{name}-" in f"-{first[: -len(SUFFIX)]}-":
        return Folder(folder.path.parent), f"{name}/{first}"
    return folder, wanted


def _find(model: str, asked: HubOptions) -> "tuple[Folder | Repository, str]":
    name, _, wanted = model.partition(":")
    if os.path.lexists(name) or name.lower().endswith(SUFFIX) or not _HUB_NAME.fullmatch(name):
        if asked.revision:
            log.warning("%s is not on Hugging Face, so its files are read whatever the revision.", model)
        return find_locally(model)
    from flashover.checkpoint import hub

    return hub.find(name, asked, wanted), wanted


def _location(folder: Path | str, first: str | None) -> str:
    """A file in a folder further down keeps its root, since its MTP file may lie anywhere under that."""
    return str(folder) if first is None else f"{folder}{':' if '/' in first or isinstance(folder, str) else '/'}{first}"


def _read_config(files: Files) -> dict[str, Any]:
    raw = read_json(files, "config.json")
    if raw is None:
        which = "one of the folders under its snapshots/" if "snapshots" in files.names() else "the folder that has it"
        raise CheckpointError(f"{files.origin} has no config.json. Name {which}, or finish the download.")
    return raw


def _validate(name: str, files: Files, wanted: str, change: _Change, skim: bool = False) -> Checkpoint:
    folder = files.path if isinstance(files, Folder) else None
    if first := choose_model(files, wanted):
        model = read_model(files, first)
        config = parse_config(raw := change(model_config(model)))
        inventory, own = gguf_inventory.take_inventory(files, model, config), Texts(model)
        generation = sampling_defaults(model) | {"eos_token_id": own.stop_tokens()}
        texts: Files = own
    else:
        original = _read_config(files)
        config = parse_config(raw := change(original))
        generation, texts = read_json(files, "generation_config.json") or {}, files
        cut = range(config.layers, text_fields(original).integer("num_hidden_layers", 40))
        inventory = take_inventory(files, raw, config, cut, skim)
    location, stop_tokens = _location(folder or files.origin, first), _stop_tokens(generation, raw, config)
    census = inventory.census(config)
    return Checkpoint(name, location, folder, raw, config, census, generation, stop_tokens, inventory, texts)


def _synthetic(name: str, raw: dict[str, Any]) -> Checkpoint:
    config, generation = parse_config(raw), dict(synthetic.GENERATION)
    census = synthetic.synthetic_census(name, raw, config)
    return Checkpoint(name, name, None, raw, config, census, generation, _stop_tokens(generation, raw, config), None)


def _stop_tokens(generation: dict[str, Any], raw: dict[str, Any], config: ModelConfig) -> frozenset[int]:
    """Return the end tokens of generation_config.json or, failing that, of config.json."""
    for fields in (Fields(generation, "generation_config.json"), text_fields(raw), Fields(raw)):
        if tokens := frozenset(token for token in fields.integers("eos_token_id") if token < config.vocabulary):
            return tokens
    return frozenset()
