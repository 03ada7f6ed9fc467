"""MoE unpermute: each token gets the sum of its rows, weighted by `probs`.

The hidden dim `h` splits freely. The rows `p` split through a body: a rank combines its own rows
into a partial sum, and counts all others as dropped.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from npu_sharding import Body, Form, Part, TensorInfo

from ._common import leaf, randn_bf16, upcast
from ._device.limits import strict_chips
from ._routing import add_rows, inverse, kept_rows_grad, requires, sample_routing
from ._schemas import inner_unpermute, unpermute, unpermute_grad, unpermute_grad_v2


def _own_slots(part: Part, sorted_indices: Tensor) -> Tensor:
    """Rotate the row numbers so that this rank's come first. They stay distinct, as they must,
    and one that is out of range stays as it is."""
    count = sorted_indices.shape[0]
    is_row = (sorted_indices >= 0) & (sorted_indices < count)
    return torch.where(is_row, (sorted_indices - part.offset("p")) % count, sorted_indices)


def _own_rows(part: Part, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Any) -> Any:
    return unpermute(permuted_tokens, _own_slots(part, sorted_indices), probs)


def _own_rows_saved(part: Part, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Any) -> Any:
    return inner_unpermute(permuted_tokens, _own_slots(part, sorted_indices), probs)


def _own_rows_grad(
    part: Part, grad_unpermuted_tokens: Tensor, sorted_indices: Tensor, probs: Any, **call: Any
) -> Any:
    slots, rows = _own_slots(part, sorted_indices), call["permuted_tokens"]
    if probs is None:
        grad = grad_unpermuted_tokens.index_select(0, inverse(slots)[: _row_count(call)])
    else:
        grad, probs = kept_rows_grad(rows, grad_unpermuted_tokens, slots, probs)
    return grad.to(call.get("permuted_tokens_dtype") or rows.dtype), probs


def _row_count(call: dict[str, Any]) -> int:
    count = call.get("permuted_tokens_size_0")
    return call["permuted_tokens"].shape[0] if count is None else count


def _grad_samples() -> list[Any]:
    return [
        (randn_bf16(12, 8), randn_bf16(6, 8), sample_routing(12), randn_bf16(6, 2)),
        (randn_bf16(7, 3), randn_bf16(7, 3), sample_routing(7), None),
    ]


def _grad_v2_samples() -> list[Any]:
    return [
        (grad, slots, len(rows), rows.dtype, probs, False, None, rows)
        for rows, grad, slots, probs in _grad_samples()
    ]


_INPUTS = "permuted_tokens: p h, sorted_indices: m, probs?: t k"
for _op, _more, _body in (
    (unpermute, "", _own_rows),
    (inner_unpermute, ", saved?: alias(permuted_tokens)", _own_rows_saved),
):
    _op.spec(
        [
            Form(f"{_INPUTS} -> y: t h | sum p{_more}", when={"probs": True}),
            Form(f"{_INPUTS} -> y: m h | sum p{_more}"),
        ],
        split="h",
        linear=["permuted_tokens", "probs"],
        body=Body(_body, split="p"),
        requires=requires,
        samples=lambda: [
            (leaf(12, 8), sample_routing(12), leaf(6, 2)),
            (leaf(7, 3), sample_routing(7)),
        ],
    )
for _op, _sizes, _samples in (
    (unpermute_grad, {}, _grad_samples),
    (unpermute_grad_v2, {"permuted_tokens_size_0": "p"}, _grad_v2_samples),
):
    # Without probs the device returns a 0-dim tensor, and a rank that runs no kernel None.
    _op.amend({"probs": False}, kernel=lambda op=_op, **call: (op(**call)[0], None))
    _op.spec(
        [
            Form(
                "grad_unpermuted_tokens: t h, sorted_indices: m, probs?: t k, permuted_tokens?: p h"
                " -> grad(permuted_tokens), grad(probs)",
                when={"probs": True},
                linear=[
                    "grad_unpermuted_tokens",
                    "permuted_tokens -> grad(probs)",
                    "probs -> grad(permuted_tokens)",
                ],
            ),
            Form(
                "grad_unpermuted_tokens: m h, sorted_indices: m, probs?: t k, permuted_tokens?: p h"
                " -> grad(permuted_tokens), grad(probs)",
                linear=["grad_unpermuted_tokens", "permuted_tokens -> grad(probs)"],
            ),
        ],
        split="h",
        sizes=_sizes,
        body=Body(_own_rows_grad, split="p"),
        requires=requires,
        samples=_samples,
    )


@unpermute.formula
def _unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Any) -> Tensor:
    slots = sorted_indices.unsqueeze(1) if probs is None else sorted_indices.reshape(probs.shape)
    return add_rows(permuted_tokens, slots, probs)


@inner_unpermute.formula
def _with_saved_rows(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Any) -> Any:
    """The device returns its input itself. A Python kernel may not, so this is a copy."""
    return _unpermute(permuted_tokens, sorted_indices, probs), permuted_tokens.clone()


@unpermute_grad_v2.fake
def _grad_fake(grad_unpermuted_tokens: Tensor, probs: Any, **call: Any) -> Any:
    shape = _row_count(call), grad_unpermuted_tokens.shape[1]
    rows = grad_unpermuted_tokens.new_empty(shape, dtype=call["permuted_tokens_dtype"])
    return rows, None if probs is None else probs.new_empty(probs.shape)


@unpermute_grad.formula
@unpermute_grad_v2.formula
def _grad(grad_unpermuted_tokens: Tensor, sorted_indices: Tensor, probs: Any, **call: Any) -> Any:
    grad, count = grad_unpermuted_tokens, _row_count(call)
    slot = inverse(sorted_indices)[:count].long()
    if probs is None:
        grad_rows, grad_probs = grad.index_select(0, slot), None
    else:
        spread = upcast(grad).index_select(0, slot // max(probs.shape[1], 1))
        dots = (spread * call["permuted_tokens"][: len(slot)]).sum(1)
        grad_probs = dots.new_zeros(probs.numel()).index_copy_(0, slot, dots).view(probs.shape)
        grad_rows = spread.mul_(probs.flatten()[slot].unsqueeze(1))
    unused = count - len(slot)  # rows that no slot points at
    return torch.nn.functional.pad(
        grad_rows, (0, 0, 0, unused)
    ) if unused else grad_rows, grad_probs


def _gradients(grad_y: Tensor, rows: Any, info: Any, sorted_indices: Tensor, probs: Any) -> Any:
    if unpermute_grad_v2.op is None:
        grads = unpermute_grad(rows, grad_y, sorted_indices, probs)
    else:
        grads = unpermute_grad_v2(
            grad_y, sorted_indices, info.shape[0], info.dtype, probs, permuted_tokens=rows
        )
    return {"permuted_tokens": grads[0], "probs": None if probs is None else grads[1]}


def _derivative(
    grad_y: Tensor,
    permuted_tokens: Tensor | None,
    permuted_tokens_info: TensorInfo,
    sorted_indices: Tensor,
    probs: Any,
) -> Any:
    return _gradients(grad_y, permuted_tokens, permuted_tokens_info, sorted_indices, probs)


def _backward_needs_rows(probs: Tensor | None) -> bool:
    """Only the gradient of `probs` reads the rows, but some backward ops want them all the same.

    A traced graph saves them, as on the device, since it may be cached and run for another chip.
    """
    if probs is not None or unpermute_grad_v2.op is None or get_proxy_mode() is not None:
        return True
    return strict_chips.get(unpermute_grad_v2.name) == "950"


unpermute.derivative(_derivative, save_if={"permuted_tokens": _backward_needs_rows})


@inner_unpermute.derivative
def _inner_derivative(
    grad_y: Tensor, saved: Any, permuted_tokens_info: TensorInfo, sorted_indices: Tensor, probs: Any
) -> Any:
    """It keeps what the kernel chose to: without `probs`, some chips need no rows."""
    return _gradients(grad_y, saved, permuted_tokens_info, sorted_indices, probs)


unpermute_grad.no_derivative()
unpermute_grad_v2.no_derivative()
