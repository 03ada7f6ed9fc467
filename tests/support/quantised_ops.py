"""Small ops with blocks, transposed 8-bit operands, and collectives of their own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_sharding.library import communicator

FP8 = torch.float8_e4m3fn

QUANTISE = "x: b k -> y: b k, scale: b k/64"
DEQUANTISED_MM = (
    "x: m k, x_scale: m k/64, w: k n, w_scale: k/64 n, bias?: n | sum k -> y: m n | sum k"
)
GATHER_MM = "x: m k | all_gather m @hcom(world_size), w: k n -> y: m n | sum k"
MM_SCATTER = "x: m k, w: k n -> y: m n | sum k | reduce_scatter m @hcom(world_size)"


def _by_block(scale, size, dim):
    return scale.repeat_interleave(64, dim).narrow(dim, 0, size)


@torch.library.custom_op("tests::quantise", mutates_args=())
def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    if x.itemsize != 2:
        raise ValueError("it takes 16-bit floats")
    padded = F.pad(x.float().abs(), (0, -x.shape[1] % 64))
    scale = padded.unflatten(1, (-1, 64)).amax(2) / 448
    return (x / _by_block(scale, x.shape[1], 1)).to(FP8).contiguous(), scale


@torch.library.custom_op("tests::dequantised_mm", mutates_args=())
def dequantised_mm(
    x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    if w.stride(0) != 1 or w_scale.stride(0) != 1:
        raise ValueError("'w' and its scale must be transposed")
    size = x.shape[1]
    y = (x.float() * _by_block(x_scale, size, 1)) @ (w.float() * _by_block(w_scale, size, 0))
    return (y if bias is None else y + bias).bfloat16()


def dequantised_mm_call(m=4, k=100, n=6):
    x, x_scale = quantise(torch.randn(m, k).bfloat16())
    w, w_scale = quantise(torch.randn(n, k).bfloat16())
    return x, x_scale, w.t(), w_scale.t()


@torch.library.custom_op("tests::gather_mm", mutates_args=())
def gather_mm(x: Tensor, w: Tensor, hcom: str, world_size: int) -> Tensor:
    return communicator(hcom, world_size).all_gather(x) @ w


@torch.library.custom_op("tests::mm_scatter", mutates_args=())
def mm_scatter(x: Tensor, w: Tensor, hcom: str, world_size: int) -> Tensor:
    return communicator(hcom, world_size).reduce_scatter(x @ w)
