"""The one in-memory form of each weight format, whichever tool wrote the checkpoint."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.spec.formats import Format

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Packed:
    """A stack of weights, [count, out, in], in the bits that the checkpoint gave.

    | kind  | codes                        | scales                                   | other                       |
    | dense | float [count, out, in]       |                                          |                             |
    | fp8   | uint8 e4m3 [count, out, in]  | float32 [count, out / rows, in / cols]   |                             |
    | nvfp4 | uint8 [count, out, in / 2]   | uint8 e4m3 [count, out, in / 16]         | `factor`, float32 [count]   |
    | int4  | uint8 [count, out, in / 2]   | float [count, out, in / cols]            | `zeros`, uint8 like scales  |

    Divisions round up. In a byte of two codes, the low nibble is the even column. INT4 codes and zeros are 0 to 15.
    """

    format: Format
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    factor: Tensor | None = None

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.codes, self.scales, self.zeros, self.factor

    def __getitem__(self, which: slice) -> "Packed":
        rest = [None if part is None else part[which] for part in self.tensors()[1:]]
        return Packed(self.format, self.codes[which], *rest)

    def nibbles(self) -> Tensor:
        """Return 4-bit codes one to a byte, [count, out, in]."""
        return torch.stack((self.codes & 15, self.codes >> 4), -1).flatten(-2)

    def unpack(self) -> Tensor:
        """Return the weights' values in float32, [count, out, in]."""
        if self.scales is None:
            return self.codes.float()
        if self.format.kind == "fp8":
            values = decode_e4m3(self.codes)
            return values * self._spread(self.scales, values)
        if self.factor is not None:
            table = torch.tensor(_E2M1 + tuple(-value for value in _E2M1), device=self.codes.device)
            values = table[self.nibbles().int()]
            return values * self._spread(decode_e4m3(self.scales), values) * self.factor[:, None, None]
        assert self.zeros is not None
        values = self.nibbles().float()
        return (values - self._spread(self.zeros, values)) * self._spread(self.scales, values)

    def _spread(self, blocks: Tensor, like: Tensor) -> Tensor:
        rows, columns = self.format.block
        spread = blocks.float().repeat_interleave(rows, 1).repeat_interleave(columns, 2)
        return spread[:, : like.shape[1], : like.shape[2]]


def decode_e4m3(codes: Tensor) -> Tensor:
    """Return the float32 values of e4m3 bytes. torch does this in software, so it works on any card."""
    return codes.view(torch.float8_e4m3fn).float()
