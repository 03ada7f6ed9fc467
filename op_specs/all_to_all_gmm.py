"""Expert parallelism's all-to-all, fused with the experts' grouped matmul.

`npu_alltoallv_gmm` sends rows that are sorted by global expert, regroups what arrives by expert and
then by sender, and multiplies. `npu_gmm_alltoallv` is the way back: it multiplies, regroups by peer
and sends. With `e` experts on each rank, item `peer * e + expert` of `send_counts` or `recv_counts`
counts the rows for that pair. Beside this, each op may compute `mm_x @ mm_weight`, which is local.

The number of rows differs from rank to rank, which no placement can say. So both ops take local
tensors only.
"""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from npu_sharding.library import communicator, declare

from ._chips import ONLY_950, Limit, limits, only_on
from ._common import Call, invert_permutation, require_floats
from .moe_re_routing import order_by_expert

_ARGUMENTS = (
    "Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, int[] send_counts,"
    " int[] recv_counts, *, Tensor? send_counts_tensor=None, Tensor? recv_counts_tensor=None,"
    " Tensor? mm_x=None, Tensor? mm_weight=None, bool trans_gmm_weight=False,"
    " bool trans_mm_weight=False"
)
all_to_all_gmm = declare(
    f"npu_alltoallv_gmm({_ARGUMENTS}, bool permute_out_flag=False, str? comm_mode=None)"
    " -> (Tensor, Tensor, Tensor)",
    "y mm_y rows",
)
gmm_all_to_all = declare(
    f"npu_gmm_alltoallv({_ARGUMENTS}, str? comm_mode=None) -> (Tensor, Tensor)", "y mm_y"
)

# The specs


def _refuse_dtensors() -> NoReturn:
    """No call on DTensors fits, since each rank has its own number of rows."""
    raise ValueError(
        "it takes no DTensors, since each rank has its own number of rows. Pass local tensors, "
        "from to_local(), or use npu_sharding.moe."
    )


all_to_all_gmm.spec(_refuse_dtensors, samples=list)
gmm_all_to_all.spec(_refuse_dtensors, samples=list)

# The formulas


def _right_operand(name: str, x: Tensor, weight: Tensor, ndim: int, is_transposed: bool) -> Tensor:
    """Check the operands of one of the two products. Return the weight as it is multiplied."""
    x_name, weight_name = f"{name}_x", f"{name}_weight"
    require_floats(**{x_name: x})
    if weight.dtype != x.dtype:
        raise ValueError(f"'{weight_name}' is {weight.dtype}. Cast it to {x.dtype}, as '{x_name}'.")
    inner_dim = -1 if is_transposed else -2
    if x.ndim != 2 or weight.ndim != ndim or weight.shape[inner_dim] != x.shape[1]:
        raise ValueError(
            f"'{x_name}' is {list(x.shape)}, and '{weight_name}' is {list(weight.shape)}. Pass "
            f"[rows, H], and a weight of {ndim} dims that ends in [H, N], or in [N, H] with "
            f"trans_{weight_name}=True."
        )
    return weight.mT if is_transposed else weight


def _checked_weights(call: Call) -> tuple[Tensor, Tensor | None]:
    """Check all that needs no communicator. Return the two weights as they are multiplied."""
    if call["send_counts_tensor"] is not None or call["recv_counts_tensor"] is not None:
        raise ValueError(
            "the device's kernel rejects 'send_counts_tensor' and 'recv_counts_tensor'. "
            "Pass only the two lists."
        )
    x, ranks = call["gmm_x"], call["ep_world_size"]
    weight = _right_operand("gmm", x, call["gmm_weight"], 3, call["trans_gmm_weight"])
    experts = weight.shape[0]
    for name in ("send_counts", "recv_counts"):
        counts = call[name]
        if not counts or len(counts) != ranks * experts or min(counts) < 0:
            raise ValueError(
                f"'{name}' is {list(counts)}. Pass a count of 0 or more for each of the {experts} "
                f"experts in 'gmm_weight', on each of the {ranks} ranks of 'ep_world_size'."
            )
    if sum(call["send_counts"]) != x.shape[0]:
        raise ValueError(
            f"'send_counts' adds up to {sum(call['send_counts'])}, and 'gmm_x' has {x.shape[0]} "
            "rows. Pass counts that add up to the rows."
        )

    mm_x, mm_weight = call["mm_x"], call["mm_weight"]
    if mm_x is None and mm_weight is None:
        return weight, None
    if mm_x is None or mm_weight is None:
        raise ValueError("only one of 'mm_x' and 'mm_weight' is given. Pass both or neither.")
    return weight, _right_operand("mm", mm_x, mm_weight, 2, call["trans_mm_weight"])


class _Exchange:
    """A call's all-to-all. `sent` and `received` count rows, as [peers, experts]."""

    def __init__(self, call: Call) -> None:
        self.group = communicator(call["hcom"], call["ep_world_size"])
        self.sent = torch.tensor(call["send_counts"], device="cpu").view(self.group.size, -1)
        self.received = torch.tensor(call["recv_counts"], device="cpu").view(self.group.size, -1)
        to_itself = self.sent[self.group.rank].tolist()
        from_itself = self.received[self.group.rank].tolist()
        if to_itself != from_itself:
            raise ValueError(
                f"'send_counts' says that this rank sends {to_itself} rows to itself, but "
                f"'recv_counts' that it gets {from_itself}. Order both by peer, and then by expert."
            )

    def run(self, rows: Tensor) -> Tensor:
        return self.group.all_to_all(rows, self.received.sum(1).tolist(), self.sent.sum(1).tolist())


def _multiply_by_expert(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    groups = rows.split(counts.sum(0).tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, weight, strict=True)])


def _shared_product(call: Call, mm_weight: Tensor | None) -> Tensor | None:
    return None if mm_weight is None else call["mm_x"] @ mm_weight


@all_to_all_gmm.reference
def _send_and_multiply(**call: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    weight, mm_weight = _checked_weights(call)
    exchange = _Exchange(call)
    by_sender = exchange.run(call["gmm_x"].contiguous())
    rows = by_sender[order_by_expert(exchange.received, len(by_sender))]
    y = _multiply_by_expert(rows, weight, exchange.received)
    return y, _shared_product(call, mm_weight), rows if call["permute_out_flag"] else None


@gmm_all_to_all.reference
def _multiply_and_send(**call: Any) -> tuple[Tensor, Tensor | None]:
    weight, mm_weight = _checked_weights(call)
    exchange = _Exchange(call)
    products = _multiply_by_expert(call["gmm_x"], weight, exchange.sent)
    by_peer = products[invert_permutation(order_by_expert(exchange.sent, len(products)))]
    return exchange.run(by_peer), _shared_product(call, mm_weight)


@gmm_all_to_all.fake
def _fake_products(**call: Any) -> tuple[Tensor, Tensor | None]:
    weight, mm_weight = _checked_weights(call)
    y = call["gmm_x"].new_empty(sum(call["recv_counts"]), weight.shape[2])
    return y, _shared_product(call, mm_weight)


@all_to_all_gmm.fake
def _fake_products_and_rows(**call: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    y, mm_y = _fake_products(**call)
    rows = y.new_empty(y.shape[0], call["gmm_x"].shape[1]) if call["permute_out_flag"] else None
    return y, mm_y, rows


# Trainers write the derivative by hand: the other op, with the two lists swapped and the weight
# transposed, and a grouped matmul of type 2 for the weight's gradient.
all_to_all_gmm.no_derivative()
gmm_all_to_all.no_derivative()

# The chips. Earlier versions of CANN refuse what breaks the limits on bytes and on top-k.

_BOTH = [all_to_all_gmm, gmm_all_to_all]
_ONLY_A3 = ("A3",)


def _ranks_between(least: int, most: int, chips: tuple[str, ...]) -> Limit:
    def is_kept(ep_world_size: int) -> bool:
        return least <= ep_world_size <= most and ep_world_size.bit_count() == 1

    return Limit(f"a number of ranks that is a power of 2, from {least} to {most}", is_kept, chips)


def _experts_up_to(most: int) -> Limit:
    def is_kept(send_counts: list[int], ep_world_size: int) -> bool:
        return len(send_counts) <= most * ep_world_size

    return Limit(f"at most {most} experts on each rank", is_kept)


def _has_half_precision(gmm_x: Tensor, mm_x: Tensor | None) -> bool:
    return all(x is None or x.dtype in (torch.float16, torch.bfloat16) for x in (gmm_x, mm_x))


def _moves_2_mb_with_each_peer(
    gmm_x: Tensor, ep_world_size: int, send_counts: list[int], recv_counts: list[int]
) -> bool:
    row_bytes = math.prod(gmm_x.shape[1:]) * gmm_x.itemsize
    counts = torch.tensor(send_counts + recv_counts, device="cpu")
    return all(rows.sum() * row_bytes >= 2**21 for rows in counts.tensor_split(2 * ep_world_size))


def _has_small_shared_product(mm_x: Tensor, mm_weight: Tensor) -> bool:
    has_narrow_rows = all(size <= 12288 for size in mm_x.shape[1:])
    return mm_x.numel() > 0 and has_narrow_rows and all(0 < n < 65536 for n in mm_weight.shape)


def _routed_row_limits(counts: str, verb: str) -> tuple[Limit, Limit]:
    """`counts` is the list that counts this rank's own tokens, once for each of their experts."""

    def has_rows(**call: list[int]) -> bool:
        return 0 < sum(call[counts]) < 52428800

    def has_usual_top_k(mm_x: Tensor | None, **call: list[int]) -> bool:
        return mm_x is None or 2 * len(mm_x) <= sum(call[counts]) < 9 * len(mm_x)

    top_k = f"a top-k of 2 to 8: that many rows to {verb} for each row of 'mm_x'"
    return (
        Limit(f"1 to 52428799 rows to {verb}", has_rows),
        Limit(top_k, has_usual_top_k, manual_only=True),
    )


only_on(("A3", "950"), _BOTH, instead="an all-to-all and npu_grouped_matmul")
limits(
    _BOTH,
    Limit("fp16 or bf16", _has_half_precision),
    _ranks_between(8, 128, _ONLY_A3),
    Limit("at most 256 experts over all ranks", lambda send_counts: len(send_counts) <= 256),
    Limit(
        "H and N from 1 to 65535",
        lambda gmm_weight: all(0 < size < 65536 for size in gmm_weight.shape[1:]),
    ),
)
limits(
    all_to_all_gmm,
    _ranks_between(2, 256, ONLY_950),
    _ranks_between(2, 64, ONLY_950)._replace(manual_only=True),
    _experts_up_to(48),
    _experts_up_to(32)._replace(manual_only=True),
    *_routed_row_limits("send_counts", "send"),
)
limits(
    gmm_all_to_all,
    _ranks_between(2, 64, ONLY_950),
    _experts_up_to(32),
    *_routed_row_limits("recv_counts", "receive"),
)
limits(
    _BOTH,
    Limit(
        "an 'mm_x' with rows of at most 12288, for a product of 1 to 65535 columns, neither empty",
        _has_small_shared_product,
    ),
    when=lambda mm_x, mm_weight: mm_x is not None and mm_weight is not None,
)
limits(
    _BOTH,
    Limit(
        "at least 2 MB of rows to and from each rank",
        _moves_2_mb_with_each_peer,
        _ONLY_A3,
        manual_only=True,
    ),
)
