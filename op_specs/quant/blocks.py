"""The maths of blocks. `blocks` maps each blocked dim to the length of its blocks.

The last block of a dim may be ragged. It counts as padded with zeros.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import E8M0, Format, decode, encode

#: How many values an MX scale serves, unless an op's argument says otherwise.
MX_BLOCK = 32


def largest_magnitudes(values: Tensor, blocks: Mapping[int, int]) -> Tensor:
    """Return the largest magnitude in each block, in fp32."""
    magnitudes = values.abs()
    for dim, length in blocks.items():
        magnitudes = _in_blocks(magnitudes, dim, length).amax(-1).movedim(-1, dim)
    return magnitudes.float()


def spread(scales: Tensor, blocks: Mapping[int, int], shape: torch.Size) -> Tensor:
    """Repeat each block's scale for each of its values, in a tensor of `shape`."""
    for dim, length in blocks.items():
        scales = scales.repeat_interleave(length, dim).narrow(dim, 0, shape[dim])
    return scales


def in_pairs(scales: Tensor, dim: int) -> Tensor:
    """Lay MX scales out as the ops do: `dim` counts pairs, and a new last dim holds each pair."""
    return _in_blocks(scales, dim, 2).movedim(-2, dim % scales.ndim)


def with_one_nan(scales: Tensor) -> Tensor:
    """Give each NaN the same bits. Those of a maximum depend on the size of the tensor."""
    return torch.where(scales.isnan(), torch.nan, scales)


def _in_blocks(tensor: Tensor, dim: int, length: int) -> Tensor:
    """Replace `dim` by two last dims, of which the first counts its blocks."""
    count = (tensor.shape[dim] + length - 1) // length
    padded = F.pad(tensor.movedim(dim, -1), (0, count * length - tensor.shape[dim]))
    return padded.unflatten(-1, (count, length))


class MxRecipe(NamedTuple):
    """How an MX op chooses its scales and rounds its values. See docs/quantised.md."""

    format: Format
    round_mode: str
    scale_alg: int
    dst_type_max: float
    max_low_bound: float

    def quantise(self, values: Tensor, blocks: Mapping[int, int]) -> tuple[Tensor, Tensor]:
        """Return the quantised values, and one e8m0 scale for each block."""
        scales = self._scales(largest_magnitudes(values, blocks))
        scaled = values.float() / spread(decode(scales, E8M0), blocks, values.shape)
        return encode(scaled, self.format, self.round_mode), scales

    def _scales(self, largest: Tensor) -> Tensor:
        if self.scale_alg == 0:
            codes = encode(largest, E8M0).int() - self.format.largest_exponent
        elif self.scale_alg == 1:
            codes = _code_above(largest.clamp(min=self.max_low_bound), self.format.largest)
        else:
            codes = _code_above(largest, self.dst_type_max or self.format.largest)
        codes = codes.clamp(min=0).masked_fill(largest == 0, 0)
        return codes.masked_fill(~largest.isfinite(), 255).to(torch.uint8)


def _code_above(largest: Tensor, top: float) -> Tensor:
    """Return the e8m0 code of the least power of two that scales `largest` down to `top`."""
    ratio = largest / largest.new_full((), top)  # CUDA would multiply by a number's reciprocal
    below = encode(ratio, E8M0)
    return below.int() + (ratio > decode(below, E8M0))
