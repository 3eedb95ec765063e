"""Weights from GGUF files. This undoes what llama.cpp's converter changed, so the model sees only one arrangement."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from flashover.checkpoint.inventory import Inventory
from flashover.spec.config import ModelConfig
from flashover.spec.dense import Form, split_name
from flashover.spec.vision import TOWER
from flashover.weights.from_files import FileWeights
from flashover.weights.reader import Held
from flashover.weights.source import ExpertRun, Piece, cut
from flashover.weights.stepped import Stepped


class GgufWeights(FileWeights):
    def __init__(
        self, folder: Path, inventory: Inventory, config: ModelConfig, device: torch.device, held: Held = None
    ) -> None:
        super().__init__(folder, inventory, config, device, held)
        # The file has the first value head of every key head, then every second one, and so on.
        net, hidden = config.deltanet, config.hidden
        heads = torch.arange(net.value_heads, device=device).view(-1, net.key_heads).T.flatten()
        values = (heads[:, None] * net.value_width + torch.arange(net.value_width, device=device)).flatten()
        channels = torch.cat((torch.arange(2 * net.keys, device=device), 2 * net.keys + values))
        # For a tensor that is not simply stored: an axis, and where along it the file has each of the model's places.
        self._places = {
            **{f"linear_attn.{name}": (0, heads) for name in ("in_proj_a", "in_proj_b", "A_log", "dt_bias")},
            **{f"linear_attn.{name}": (0, channels) for name in ("in_proj_qkv", "conv1d")},
            "linear_attn.in_proj_z": (0, values),
            "linear_attn.out_proj": (1, values),
            "mtp.fc_embedding": (1, torch.arange(hidden, device=device)),
            "mtp.fc_hidden": (1, torch.arange(hidden, 2 * hidden, device=device)),
        }
        self._latest: dict[str, Tensor | Stepped] = {}  # a rank takes its queries, keys and values from one matrix

    def tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        stored, rest = super().tensor, split_name(name)[1]
        if name.startswith(TOWER):  # only the patches' weight is changed: it is parted by frame
            parts = [stored(each, dtype) for each in self._sources(name)]
            return torch.cat(parts, 2) if len(parts) > 1 else parts[0]
        if name in self._inventory.plain and dtype.is_floating_point:
            values = self._whole(name, lambda each: stored(each, torch.float32))
            assert isinstance(values, Tensor)
            if rest == "linear_attn.A_log":
                return (-values).log().to(dtype)
            return (values - 1 if "norm" in rest and rest != "linear_attn.norm" else values).to(dtype)
        whole = self._whole(name, lambda each: stored(each, dtype))
        assert isinstance(whole, Tensor)
        return whole

    def piece(self, name: str, dtype: torch.dtype, axis: int, which: range) -> Tensor:
        return (
            cut(self.tensor(name, dtype), axis, which)
            if self._changed(name)
            else super().piece(name, dtype, axis, which)
        )

    def stepped(self, piece: Piece, form: Form, dtype: torch.dtype) -> Stepped:
        stored = super().stepped
        if not self._changed(piece.name):
            return stored(piece, form, dtype)
        whole = self._whole(piece.name, lambda each: stored(Piece(each), form, dtype))
        assert isinstance(whole, Stepped)
        return cut(whole, piece.axis, piece.which)

    def expect(self, order: list[Piece | ExpertRun]) -> None:
        stored: list[Piece | ExpertRun] = []
        for ask in order:
            stored += (
                map(Piece, self._sources(ask.name)) if isinstance(ask, Piece) and self._changed(ask.name) else [ask]
            )
        super().expect(stored)

    def _changed(self, name: str) -> bool:
        return name in self._inventory.made_of or split_name(name)[1] in self._places

    def _sources(self, name: str) -> tuple[str, ...]:
        return self._inventory.made_of.get(name, (name,))

    def _whole(self, name: str, read: Callable[[str], Tensor | Stepped]) -> Tensor | Stepped:
        if name in self._latest:
            return self._latest[name]
        parts = [read(each) for each in self._sources(name)]
        plain = [part for part in parts if isinstance(part, Tensor)]
        whole = parts[0] if len(parts) == 1 else torch.cat(plain) if plain else Stepped.join(parts)
        if (rest := split_name(name)[1]) in self._places:
            axis, places = self._places[rest]
            whole = whole.take(axis, places) if isinstance(whole, Stepped) else whole.index_select(axis, places)
        self._latest = {name: whole} if rest == "linear_attn.in_proj_qkv" else {}
        return whole
