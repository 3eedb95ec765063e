"""From a MODEL string to a validated checkpoint, by its configuration and headers alone."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flashover.checkpoint import synthetic
from flashover.checkpoint.config.fields import Fields
from flashover.checkpoint.config.overrides import Overrides, apply_overrides
from flashover.checkpoint.config.text import parse_config, text_fields
from flashover.checkpoint.files import Files, Folder, read_json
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


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    location: str  # what `reopen_checkpoint` takes: a resolved folder or a synthetic name
    folder: Path | None  # None when synthetic, or left on the Hub
    raw_config: dict[str, Any]  # config.json, after overrides
    config: ModelConfig
    census: Census
    generation: dict[str, Any]  # generation_config.json, or empty
    stop_tokens: frozenset[int]
    inventory: Inventory | None = field(repr=False)  # None when synthetic

    @property
    def has_vision(self) -> bool:
        return self.census.vision is not None

    @property
    def has_mtp(self) -> bool:
        return self.census.mtp is not None

    def special_tokens(self) -> frozenset[int]:
        """Those that end an answer, and those that the tokenizer adds to its vocabulary."""
        tokenizer = self.folder and read_json(Folder(self.folder), "tokenizer.json")
        return self.stop_tokens | {token["id"] for token in (tokenizer or {}).get("added_tokens", ())}


def open_checkpoint(
    model: str, hf_overrides: Overrides = None, hub: HubOptions = NEWEST, *, download: bool = True
) -> Checkpoint:
    """Open a folder, a Hugging Face name, `demo` or `synthetic:FORMAT`.

    A model on the Hub is validated there before it is fetched. Without `download` it stays there, which is
    enough to inspect it.
    """
    model = os.fspath(model)
    if model.startswith(synthetic.PREFIX):
        return _synthetic(model, apply_overrides(synthetic.synthetic_config(), hf_overrides))
    files = _find(model, hub)
    checkpoint = _open(model, files, hf_overrides)
    if download and not isinstance(files, Folder) and checkpoint.inventory is not None:
        folder = files.download(checkpoint.inventory.files)
        return replace(reopen_checkpoint(str(folder), checkpoint.raw_config), name=model)
    return checkpoint


def read_census(model: str, hf_overrides: Overrides = None, hub: HubOptions = NEWEST) -> Census:
    """What a plan needs, in a fraction of the time: of 300,000 tensors, nearly all are like another expert's."""
    if not model.startswith(synthetic.PREFIX):
        with suppress(CheckpointError):  # the full reading knows whether this is a fault, and which
            return _open(model, _find(model, hub), hf_overrides, skim=True).census
    return open_checkpoint(model, hf_overrides, hub, download=False).census


def reopen_checkpoint(location: str, raw_config: dict[str, Any]) -> Checkpoint:
    """Open in another process what `open_checkpoint` returned, with no network and no second round of overrides."""
    if location.startswith(synthetic.PREFIX):
        return _synthetic(location, raw_config)
    files = _folder(location, Path(location))
    return _validate(location, files, _read_config(files), raw_config)


def _find(model: str, asked: HubOptions) -> "Folder | Repository":
    path = DEMO if model == "demo" else Path(os.path.expanduser(model))
    if os.path.exists(path) or not _HUB_NAME.fullmatch(model):
        if asked.revision:
            log.warning("%s is not on Hugging Face, so its files are read whatever the revision.", model)
        return _folder(model, path)
    from flashover.checkpoint import hub

    return hub.find(model, asked)


def _folder(model: str, path: Path) -> Folder:
    if model and os.path.isdir(path):
        return Folder(path.resolve())
    if os.path.isfile(path):
        raise CheckpointError(f"{model} is a file. Name the folder that holds config.json and the .safetensors files.")
    raise CheckpointError(
        f"There is no folder {model!r}. Name a checkpoint's folder, a Hugging Face model such as "
        "Qwen/Qwen3.8-Flash-Next-FP8, demo, or synthetic:nvfp4."
    )


def _read_config(files: Files) -> dict[str, Any]:
    raw = read_json(files, "config.json")
    if raw is None:
        which = "one of the folders under its snapshots/" if "snapshots" in files.names() else "the folder that has it"
        raise CheckpointError(f"{files.origin} has no config.json. Name {which}, or finish the download.")
    return raw


def _open(name: str, files: Files, hf_overrides: Overrides, skim: bool = False) -> Checkpoint:
    original = _read_config(files)
    return _validate(name, files, original, apply_overrides(original, hf_overrides), skim)


def _validate(name: str, files: Files, original: dict[str, Any], raw: dict[str, Any], skim: bool = False) -> Checkpoint:
    config = parse_config(raw)
    generation = read_json(files, "generation_config.json") or {}
    cut = range(config.layers, text_fields(original).integer("num_hidden_layers", 40))
    inventory = take_inventory(files, raw, config, cut, skim)
    folder = files.path if isinstance(files, Folder) else None
    stop_tokens = _stop_tokens(generation, raw, config)
    return Checkpoint(
        name, files.origin, folder, raw, config, inventory.census(config), generation, stop_tokens, inventory
    )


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
