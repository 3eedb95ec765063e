"""The first rank's work on pictures. The scheduler decides what is looked at, and how long the results are kept."""

import numpy as np
import torch
from torch import Tensor

from flashover.comm.group import Group
from flashover.model.tower import Tower, View
from flashover.plan import tower as sizes
from flashover.wire.pictures import Look, Paste


class Viewer:
    def __init__(self, tower: Tower, width: int, tokens: int) -> None:
        """`tokens` are those of the largest picture."""
        self.tower, self._width, self._tokens = tower, width, tokens
        self._views: dict[bytes, View] = {}
        place = "on the device" if tower.on_card else "in host memory"
        self.summary = f"Vision: the tower is {place}, for images of up to {tokens:,} tokens"

    def room(self, looks: list[Look]) -> tuple[int, int]:
        """Upper bounds on the bytes that a step needs for pictures: throughout, and before its rows run."""
        config, itemsize = self.tower.config, self.tower.dtype.itemsize
        largest = max((look.picture.tokens for look in looks), default=0)
        lasting = sizes.lasting_bytes(config, self._width, self._tokens, itemsize) if looks or self._views else 0
        return lasting, largest and sizes.passing_bytes(config, self._width, largest, itemsize, self.tower.on_card)

    def drop(self, digests: list[bytes]) -> None:
        for digest in digests:
            del self._views[digest]

    def look(self, looks: list[Look]) -> None:
        for look in looks:
            if look.pixels:
                self._views[look.picture.digest] = View(self._upload(look))
            self.tower.advance(self._views[look.picture.digest], look.stop)

    def rows(self, pastes: list[Paste]) -> Tensor:
        return torch.cat([self.tower.rows(self._views[each.digest], each.source, each.count) for each in pastes])

    def warm_up(self) -> None:
        """Load the library's kernels, and prove that the largest picture fits. One block stands for them all."""
        config = self.tower.config
        for tokens in {self._tokens, max(1, self._tokens // 2), min(self._tokens, 64)}:
            shape = 1, 1, config.side, tokens * config.side, 3
            view = View(torch.zeros(shape, dtype=torch.uint8, device=self.tower.device))
            self.tower.advance(view, 2)
            view.done = config.parts - 1
            self.tower.advance(view, config.parts)

    def _upload(self, look: Look) -> Tensor:
        picture, side, device = look.picture, self.tower.config.side, self.tower.device
        pixels = torch.empty(len(look.pixels), dtype=torch.uint8, pin_memory=device.type == "cuda")
        pixels.numpy()[:] = np.frombuffer(look.pixels, np.uint8)
        shape = len(picture.starts), -1, picture.rows * side, picture.columns * side, 3
        return pixels.to(device, non_blocking=True).view(shape)


def paste(viewer: Viewer | None, group: Group, pastes: list[Paste], streams: Tensor) -> None:
    """Put pictures' rows in place of their pads' streams. A stage's other ranks get them from the first."""
    counts = [each.count for each in pastes]
    own = viewer.rows(pastes) if viewer else streams.new_zeros(sum(counts), streams.shape[-1])
    for each, rows in zip(pastes, group.sum(own[None])[0].split(counts), strict=True):
        streams[each.target : each.target + each.count] = rows[:, None]
