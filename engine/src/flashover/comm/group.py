"""The ranks of one stage, which hold the same streams and a share of each block."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from flashover.plan.layout import share


@dataclass(frozen=True)
class Group:
    rank: int = 0
    width: int = 1
    handle: dist.ProcessGroup | None = None

    def share(self, count: int) -> range:
        return share(count, self.rank, self.width)

    def sum(self, parts: Tensor) -> Tensor:
        """Add a block's parts across the ranks, in float32. Every rank gets the same bits, as its router needs."""
        if self.width == 1:
            return parts
        total = parts.sum(0, keepdim=True, dtype=torch.float32)
        dist.all_reduce(total, group=self.handle)
        return total

    def join_columns(self, own: Tensor, out: Tensor) -> Tensor:
        """Fill `out`, given this rank's share of its columns."""
        count = out.shape[1]
        widest = -(-count // self.width)
        pieces = list(own.new_empty(self.width, len(own), widest))
        dist.all_gather(pieces, torch.nn.functional.pad(own, (0, widest - own.shape[1])), self.handle)
        shares = [piece[:, : len(share(count, rank, self.width))] for rank, piece in enumerate(pieces)]
        return torch.cat(shares, 1, out=out)
