"""MoE permute and unpermute by a routing map, which marks the experts `e` of each token `t`.

The rows `r` are ordered by expert, then by token. That order is global, so only the hidden dim `h`
splits. `sorted_indices` holds the row of each token's each expert. With `drop_and_pad` it holds
the token of each row instead: every expert gets as many rows, its own tokens first.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_sharding import TensorInfo

from ._common import leaf, reals, upcast
from ._schemas import (
    inner_unpermute_by_map,
    permute_by_map,
    permute_by_map_grad,
    unpermute_by_map,
    unpermute_by_map_grad,
)


def _row_count(routing_map: Any, num_out_tokens: int | None, drop_and_pad: bool) -> int:
    if routing_map.ndim != 2 or 0 in routing_map.shape:
        raise ValueError(f"'routing_map' is {list(routing_map.shape)}. Pass [tokens, experts].")
    reals("routing_map")(routing_map=routing_map)
    tokens, experts = routing_map.shape
    count, step = (
        tokens if num_out_tokens is None else num_out_tokens,
        routing_map.shape[drop_and_pad],
    )
    if not 0 < count // step * step <= tokens * experts:
        raise ValueError(f"'num_out_tokens' is {count}. Pass {step} to {tokens * experts}.")
    return count // step * step


def _require_even_rows(rows: int, tokens: int, experts: int | None, drop_and_pad: bool) -> None:
    """`experts` is None for a call that has no probabilities, and so needs no row's expert."""
    count, what = (experts, "experts") if drop_and_pad else (tokens, "tokens")
    if tokens == 0 or count == 0 or (count is not None and rows % count):
        what = f"{count} {what}" if tokens else "1 or more tokens"
        raise ValueError(f"there are {rows} rows. Pass as many for each of {what}.")


def _permute_grad_requires(sorted_indices: Any, probs_grad: Any, **call: Any) -> None:
    reals("permuted_token_out_grad", "routing_map")(**call)
    _require_indices(sorted_indices=sorted_indices)
    experts = None if probs_grad is None else call["experts_num"]
    _require_even_rows(sorted_indices.numel(), call["tokens_num"], experts, call["drop_and_pad"])


def _require_indices(**indices: Any) -> None:
    for name, given in indices.items():
        if given.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"'{name}' is {given.dtype}. Pass the int32 one from the forward op.")


def _requires(probs: Any, routing_map: Any, restore_shape: Any, **call: Any) -> None:
    """Of unpermute and its backward op."""
    reals("permuted_tokens", "unpermuted_tokens_grad", "probs")(probs=probs, **call)
    reals("routing_map")(routing_map=routing_map)
    names = ["out_index", "permuted_token_id"] if "out_index" in call else ["sorted_indices"]
    _require_indices(**{name: call[name] for name in names})
    if probs is not None and routing_map is None and not call["drop_and_pad"]:
        raise ValueError("'probs' needs 'routing_map' to find each row's expert. Pass it.")
    if probs is not None and call["permuted_tokens"] is None:
        raise ValueError("the gradient of 'probs' needs 'permuted_tokens'. Pass it.")
    if len(restore_shape) != 2 or min(restore_shape) < 0:
        raise ValueError(f"'restore_shape' is {list(restore_shape)}. Pass [tokens, hidden].")
    experts = probs.shape[1] if probs is not None and probs.ndim == 2 else None
    _require_even_rows(call[names[0]].numel(), restore_shape[0], experts, call["drop_and_pad"])


def _permute_samples() -> list[Any]:
    call: Any = {"tokens": leaf(6, 8), "routing_map": torch.rand(6, 4).argsort(1) < 2}
    call |= {"num_out_tokens": 12, "probs": None, "drop_and_pad": False}
    return [call | {"probs": leaf(6, 4)}, call | {"drop_and_pad": True}]


def _permute_grad_samples() -> list[Any]:
    with torch.no_grad():
        calls = _permute_samples()
        return [(*permute_by_map(**c), c["routing_map"], 4, 6, c["drop_and_pad"]) for c in calls]


def _unpermute_samples() -> list[Any]:
    """No token has two padded rows, since the device may order those either way."""
    _, _, by_slot, chosen, *_ = _permute_grad_samples()[0]
    call = {"restore_shape": [6, 8], "routing_map": chosen, "probs": leaf(6, 4)}
    return [
        call
        | {"permuted_tokens": leaf(len(order), 8), "sorted_indices": order, "drop_and_pad": pad}
        for order, pad in ((torch.randperm(6).int()[:4], True), (by_slot, False))
    ]


def _unpermute_grad_samples() -> list[Any]:
    with torch.no_grad():
        return [_grad_call(leaf(6, 8), **call) for call in _unpermute_samples()]


permute_by_map.spec(
    "tokens: t h, routing_map: t e, probs?: t e"
    " -> rows: r h, row_probs?: r | same h, sorted_indices: r | same h",
    split="h",
    linear="tokens -> rows",
    requires=_row_count,
    samples=_permute_samples,
)
permute_by_map_grad.spec(
    "permuted_token_out_grad: r h, probs_grad?: r, sorted_indices: r, routing_map: t e"
    " -> grad_tokens: t h, grad_probs?: t e | same h",
    split="h",
    linear=["permuted_token_out_grad -> grad_tokens", "probs_grad -> grad_probs"],
    sizes={"tokens_num": "t", "experts_num": "e"},
    requires=_permute_grad_requires,
    samples=_permute_grad_samples,
)

_INPUTS = "permuted_tokens: r h, sorted_indices: r, probs?: t e, routing_map?: t e"
_OPTIONS: dict[str, Any] = {"split": "h", "sizes": {"restore_shape": "t h"}, "requires": _requires}
unpermute_by_map.spec(
    f"{_INPUTS} -> y: t h",
    linear=["permuted_tokens", "probs"],
    samples=_unpermute_samples,
    **_OPTIONS,
)
inner_unpermute_by_map.spec(
    f"{_INPUTS} -> y: t h, out_index: r | same h, token_ids: r | same h, row_probs?: r | same h",
    linear=["permuted_tokens -> y", "probs -> y row_probs"],
    samples=lambda: _unpermute_samples()[:1],  # the other leaves the indices unwritten
    **_OPTIONS,
)
unpermute_by_map_grad.spec(
    "unpermuted_tokens_grad: t h, out_index: r, permuted_token_id: r, routing_map?: t e,"
    " permuted_tokens?: r h, probs?: t e -> grad_rows: r h, grad(probs)",
    linear=["unpermuted_tokens_grad", "permuted_tokens -> grad(probs)", "probs -> grad_rows"],
    samples=_unpermute_grad_samples,
    **_OPTIONS,
)


def _inverse(order: Tensor) -> Tensor:
    rows, inverse = order.sort()
    if (rows != torch.arange(len(rows), device=rows.device)).any():
        raise ValueError("the indices do not name each row once. Check 'drop_and_pad'.")
    return inverse


def _tokens_of(sorted_indices: Tensor, tokens: int, drop_and_pad: bool) -> Tensor:
    """Return each row's token."""
    if drop_and_pad:
        return sorted_indices.long()
    return _inverse(sorted_indices) // (len(sorted_indices) // tokens)


def _experts_of(
    rows: int, routing_map: Any, experts: int, drop_and_pad: bool, like: Tensor
) -> Tensor:
    """Return each row's expert."""
    if drop_and_pad:
        return torch.arange(rows, device=like.device) // (rows // experts)
    top_k = rows // len(routing_map)
    if ((routing_map != 0).sum(1) != top_k).any():
        raise ValueError(
            f"{rows} rows mean {top_k} experts for each token, but 'routing_map' marks another "
            "number. Give every token as many, and permute with num_out_tokens = tokens * top-k."
        )
    return routing_map.T.nonzero()[:, 0]


@permute_by_map.fake
def _permute_fake(tokens: Tensor, routing_map: Tensor, probs: Any, **call: Any) -> Any:
    count = _row_count(routing_map, call["num_out_tokens"], call["drop_and_pad"])
    row_probs = None if probs is None else probs.new_empty(count)
    return (
        tokens.new_empty(count, tokens.shape[1]),
        row_probs,
        tokens.new_empty(count, dtype=torch.int32),
    )


@permute_by_map.formula
def _permute(
    tokens: Tensor, routing_map: Tensor, probs: Any, num_out_tokens: Any, drop_and_pad: bool
) -> Any:
    count, experts = _row_count(routing_map, num_out_tokens, drop_and_pad), routing_map.shape[1]
    expert = _experts_of(count, routing_map, experts, drop_and_pad, tokens)
    if drop_and_pad:
        token = (
            (routing_map.T == 0).byte().argsort(dim=1, stable=True)[:, : count // experts].flatten()
        )
    else:
        token = routing_map.T.nonzero()[:, 1]
    indices = token if drop_and_pad else token.argsort(stable=True)
    if probs is not None:
        probs = probs.flatten().index_select(0, token * experts + expert)
    return tokens.index_select(0, token), probs, indices


@permute_by_map_grad.formula
def _permute_grad(
    permuted_token_out_grad: Tensor,
    probs_grad: Any,
    sorted_indices: Tensor,
    routing_map: Tensor,
    drop_and_pad: bool,
) -> Any:
    rows, (tokens, experts) = upcast(permuted_token_out_grad), routing_map.shape
    token = _tokens_of(sorted_indices, tokens, drop_and_pad)
    if probs_grad is not None:
        expert = _experts_of(len(rows), routing_map, experts, drop_and_pad, rows)
        probs_grad = probs_grad.new_zeros(tokens, experts).index_put_((token, expert), probs_grad)
    return rows.new_zeros(tokens, rows.shape[1]).index_add_(0, token, rows), probs_grad


@inner_unpermute_by_map.formula
def _unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: list[int],
    probs: Any,
    routing_map: Any,
    drop_and_pad: bool,
) -> Any:
    rows, token = (
        upcast(permuted_tokens),
        _tokens_of(sorted_indices, restore_shape[0], drop_and_pad),
    )
    if probs is not None:
        probs = probs[
            token, _experts_of(len(rows), routing_map, probs.shape[1], drop_and_pad, rows)
        ]
        rows = rows * probs.unsqueeze(1)
    token_ids, out_index = sorted_indices.sort(stable=True)
    return rows.new_zeros(restore_shape).index_add_(0, token, rows), out_index, token_ids, probs


unpermute_by_map.formula(lambda **call: _unpermute(**call)[0])


@unpermute_by_map_grad.formula
def _unpermute_grad(
    unpermuted_tokens_grad: Tensor,
    out_index: Tensor,
    permuted_token_id: Tensor,
    probs: Any,
    drop_and_pad: bool,
    **call: Any,
) -> Any:
    indices = permuted_token_id[_inverse(out_index)] if drop_and_pad else out_index
    token = _tokens_of(indices, len(unpermuted_tokens_grad), drop_and_pad)
    spread = upcast(unpermuted_tokens_grad)[token]
    if probs is None:
        return spread, None
    at = token, _experts_of(len(token), call["routing_map"], probs.shape[1], drop_and_pad, spread)
    dots = (spread * call["permuted_tokens"]).sum(1)
    return spread * probs[at].unsqueeze(1), dots.new_zeros(probs.shape).index_put_(at, dots, True)


@permute_by_map.derivative
def _permute_derivative(
    grad_rows: Any, grad_row_probs: Any, sorted_indices: Tensor, routing_map: Tensor,
    drop_and_pad: bool, tokens_info: TensorInfo,
) -> Any:  # fmt: skip
    if grad_rows is None:
        shape = sorted_indices.shape[0], tokens_info.shape[1]
        grad_rows = grad_row_probs.new_zeros(shape, dtype=tokens_info.dtype)
    routing = sorted_indices, routing_map, *routing_map.shape[::-1], drop_and_pad
    grads = permute_by_map_grad(grad_rows, grad_row_probs, *routing)
    return {"tokens": grads[0], "probs": grads[1]}


def _grad_call(
    grad: Tensor, permuted_tokens: Tensor, sorted_indices: Tensor, restore_shape: list[int],
    probs: Any, routing_map: Any, drop_and_pad: bool,
) -> Any:  # fmt: skip
    rows, order = permuted_tokens, (sorted_indices, sorted_indices)
    if drop_and_pad:
        order = inner_unpermute_by_map(rows, sorted_indices, restore_shape, drop_and_pad=True)[1:3]
    return grad, *order, routing_map, rows, probs, drop_and_pad, restore_shape


@unpermute_by_map.derivative
@inner_unpermute_by_map.derivative
def _unpermute_derivative(
    grad_y: Tensor, permuted_tokens: Tensor, sorted_indices: Tensor, restore_shape: list[int],
    probs: Any, routing_map: Any, drop_and_pad: bool,
) -> Any:  # fmt: skip
    call = permuted_tokens, sorted_indices, restore_shape, probs, routing_map, drop_and_pad
    grads = unpermute_by_map_grad(*_grad_call(grad_y, *call))
    return {"permuted_tokens": grads[0], "probs": grads[1]}


permute_by_map_grad.no_derivative()
unpermute_by_map_grad.no_derivative()
