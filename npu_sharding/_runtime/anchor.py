"""Keep a compiled graph from dropping collectives whose results this rank does not read.

Each rank compiles its own graph. One with an empty shard reads none of the inputs that were
gathered for it, and one that lends a slice does not read the loan. If the compiler dropped those
collectives as dead code, the other ranks would wait for ever.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode


@torch.library.custom_op("npu_sharding::anchor", mutates_args=())
def _anchor(tensor: Tensor, needs: list[Tensor]) -> Tensor:
    return tensor.clone()


_anchor.register_fake(lambda tensor, needs: tensor.clone())
_anchor.register_autograd(
    lambda ctx, grad: (grad, [None] * ctx.count),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "count", len(inputs[1])),
)


def depending_on(tensor: Tensor, needs: list[Tensor]) -> Tensor:
    """Return the tensor. While a graph is traced, it seems to be computed from `needs` too."""
    if get_proxy_mode() is None:
        return tensor
    return _anchor(tensor, [need.detach() for need in needs])
