"""Layers in MXFP8 beside their bf16 twins, and the bytes that a rank sends for one of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.distributed.tensor import Placement, Replicate, Shard

from devtools.wire import Wire
from examples import mxfp8
from npu_sharding.testing import distribute

R, S = Replicate(), Shard


def bf16_experts(rows, weight, ends):
    groups = {"group_list": ends, "group_type": 0, "split_item": 2}
    return torch.ops.npu.npu_grouped_matmul([rows], [weight], **groups)[0]


class Product(NamedTuple):
    """One matmul of a layer, in both precisions. That of experts takes their rows' ends too."""

    in_bf16: Callable
    in_mxfp8: Callable


LINEAR = Product(F.linear, mxfp8.LinearProduct.apply)
EXPERTS = Product(bf16_experts, mxfp8.ExpertProduct.apply)


class Layer(NamedTuple):
    """Two matmuls with GELU between them, and the placements of the input and the two weights."""

    product: Product
    x: Placement
    up: Placement
    down: Placement


LAYERS = {
    "linear, tensor parallel": Layer(LINEAR, R, S(0), S(1)),
    "linear, data parallel": Layer(LINEAR, S(0), R, R),
    "experts, tensor parallel": Layer(EXPERTS, R, S(2), S(1)),
}


def run(layer, product, mesh, tokens=256, hidden=64, inner=256, experts=3):
    """Run forward and backward, and bring each result to its input's placement.

    Return the collectives with their bytes, and the output with the three gradients.
    """
    torch.manual_seed(0)
    if layer.product is LINEAR:
        shapes, ends = [(inner, hidden), (hidden, inner)], ()
    else:
        shapes = [(experts, hidden, inner), (experts, inner, hidden)]
        ends = torch.linspace(0, tokens, experts + 1)[1:].long()
        ends = (distribute(ends, mesh, [R]),)
    wholes = torch.randn(tokens, hidden), *(torch.randn(shape) / 8 for shape in shapes)
    x, up, down = inputs = [
        distribute(whole.bfloat16().requires_grad_(), mesh, [placement])
        for whole, placement in zip(wholes, layer[1:], strict=True)
    ]
    with Wire() as wire:
        y = product(F.gelu(product(x, up, *ends)), down, *ends)
        y = y.redistribute(placements=x.placements)
        grads = torch.autograd.grad(y, inputs, x.detach())
        pairs = zip(grads, inputs, strict=True)
        grads = [grad.redistribute(placements=tensor.placements) for grad, tensor in pairs]
    return wire.sent, [y.detach(), *grads]
