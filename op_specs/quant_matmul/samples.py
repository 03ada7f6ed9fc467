"""Random quantised operands and scales, for the samples of all quantised matmuls."""

import torch
from torch import Tensor

from ..quant.formats import E8M0, INT8, VENDOR_DTYPE_CODES, Format, encode

#: The values of the ops' dtype arguments.
BF16_CODE = 15
E2M1_CODE = VENDOR_DTYPE_CODES["float4_e2m1fn_x2"]
E8M0_CODE = VENDOR_DTYPE_CODES["float8_e8m0fnu"]
HIFLOAT8_CODE = VENDOR_DTYPE_CODES["hifloat8"]


def quantised(format: Format, *shape: int) -> Tensor:
    """fp4 is packed along the last dim, which `shape` gives in values."""
    spread = 16 if format == INT8 else 2
    return encode(spread * torch.randn(shape), format)


def mx_scale(*shape: int) -> Tensor:
    """Powers of two from 1/16 to 1/2, in pairs along a further dim."""
    return encode(2.0 ** torch.randint(-4, 0, (*shape, 2)), E8M0)


def float_scale(*shape: int) -> Tensor:
    return (torch.rand(shape) + 0.5) / 8
