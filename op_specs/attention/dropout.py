"""Dropout in the reference of fused attention.

The forward op draws one seed from the default generator, and returns it. The mask follows from that
seed alone, so the backward op draws it again. It is not the mask that a chip would draw.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._common import Call
from .tiles import Tile

#: The offset that the reference returns. No chip and no fake kernel does, so the backward op can
#: tell a seed whose mask it cannot draw.
_OWN_OFFSET = -1


def has_dropout(keep_prob: float) -> bool:
    """`keep_prob` is below 1."""
    return keep_prob < 1


def draw_state(call: Call) -> dict[str, int]:
    """Return a forward call's `seed` and `offset`. As on a chip, its own arguments are ignored."""
    if not has_dropout(call["keep_prob"]):
        return {"seed": 0, "offset": 0}
    seed = torch.randint(2**62, (), device=call["query"].device)
    return {"seed": int(seed), "offset": _OWN_OFFSET}


def require_own_state(call: Call) -> None:
    """Raise for a backward call whose forward call drew a mask that the reference cannot."""
    if not has_dropout(call["keep_prob"]):
        return
    if call["seed"] is None or call["offset"] is None or int(call["offset"]) != _OWN_OFFSET:
        raise NotImplementedError(
            "the reference of fused attention can draw only its own dropout masks again. Pass the "
            "'seed' and 'offset' that its forward op returned. A compiled graph loses "
            "those of npu_fusion_attention and of v2, so keep that call out of torch.compile."
        )


def factors(call: Call, tile: Tile, weights: Tensor) -> Tensor | None:
    """Return 0 for each dropped weight and 1 / keep_prob for the others; None without dropout."""
    keep_prob = call["keep_prob"]
    if not has_dropout(keep_prob):
        return None
    seed = hash((int(call["seed"]), tile.block.number, tile.rows.start, tile.keys.start))
    # On the CPU, so that one seed gives one mask on every device.
    generator = torch.Generator("cpu").manual_seed(seed)
    uniform = torch.rand(weights.shape, generator=generator, dtype=torch.float32, device="cpu")
    return (uniform < keep_prob).to(weights).div_(keep_prob)


def dropped(weights: Tensor, factors: Tensor | None) -> Tensor:
    return weights if factors is None else weights * factors
