"""Rotary position embedding: y = x * cos + rotate(x) * sin, with the tables `r1` and `r2`.

Every leading dim `b` splits, and a table is replicated along those that it broadcasts. The last
dim stays whole, since the rotation pairs elements across it. The spec assumes no layout.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from npu_sharding import Form
from npu_sharding.library import Operator, declare, helper_op

from ._chips import (
    A2_AND_A3,
    ONLY_950,
    Limit,
    float_dtypes,
    limits,
    ndim_between,
    not_empty,
    shard_keeps_limits,
    strict_kernel,
    unwritten,
)
from ._common import Call, Gradients, Samples, TensorLike, leaf, require_floats, upcast

rotary_mul = declare(
    "npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half',"
    " Tensor? rotate=None) -> Tensor",
    "y",
)
rotary_mul_backward = declare(
    "npu_rotary_mul_backward(Tensor grad, Tensor input, Tensor r1, Tensor r2,"
    " str rotary_mode='half') -> (Tensor, Tensor, Tensor)",
    "dx dr1 dr2",
    dr1="input",
    dr2="input",
)

#: The modes, each with the number that must divide the last dim.
_MODES = {"half": 2, "interleave": 2, "quarter": 4, "interleave-half": 2}
_NO_GRADIENT = (
    "'rotate' has no gradient, since the device's backward op ignores the matrix. Use a "
    "rotary_mode, or call the op under torch.no_grad()."
)

# The specs


def _require_valid_call(
    input: TensorLike,
    r1: TensorLike,
    r2: TensorLike,
    rotary_mode: str,
    rotate: TensorLike | None = None,
) -> None:
    """The tensors are floats, the mode fits the last dim, and both tables have one shape."""
    require_floats(input=input, r1=r1, r2=r2)
    if rotary_mode not in _MODES:
        raise ValueError(f"'rotary_mode' is '{rotary_mode}'. Choose from: {', '.join(_MODES)}.")
    if input.ndim == 0 or input.shape[-1] % _MODES[rotary_mode] != 0:
        raise ValueError(
            f"'input' is {list(input.shape)}. Make {_MODES[rotary_mode]} divide its last dim."
        )
    if r1.shape != r2.shape:
        raise ValueError(f"'r1' is {list(r1.shape)} and 'r2' {list(r2.shape)}. Pass one shape.")
    if rotate is None:
        return
    if rotate.dtype != input.dtype:
        raise ValueError(f"'rotate' is {rotate.dtype}. Give it the dtype of 'input'.")
    # torch_npu's derivative would give a wrong gradient. Its autograd kernel leaves grad mode on,
    # which shows here. Without the wheel, `_derivative` raises.
    if torch.is_grad_enabled() and (input.requires_grad or r1.requires_grad or r2.requires_grad):
        raise ValueError(_NO_GRADIENT)


def _head_dims(r1: TensorLike) -> tuple[int, ...]:
    """The dims where a table's size of 1 can only stand for the heads: TND, BSND or BNSD."""
    if r1.ndim == 3:
        return (1,)
    if r1.ndim == 4 and max(r1.shape[1:3]) > 1:
        return (1, 2)
    return ()


def _is_bnsd(input: TensorLike, r1: TensorLike) -> bool:
    """The layout is BNSD, the only one in which a shard can break a limit of the chips."""
    return bool(input.ndim == r1.ndim == 4 and r1.shape[1] == 1 and r1.shape[2] == input.shape[2])


def _chips_take_shard(whole: Call, **shard: object) -> bool:
    """Each chip that takes the whole call takes the shard, whose sequence may be too short."""
    op = rotary_mul_backward if "grad" in shard else rotary_mul
    return shard_keeps_limits(op, whole, shard)


def _tables_need_grad(r1: TensorLike, r2: TensorLike) -> bool:
    """A table requires a gradient."""
    return r1.requires_grad or r2.requires_grad


def _with_table_gradients(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Set `requires_grad` on the local tables, or the chips would not write their gradients."""
    return _backward_with_tables(grad, input, r1, r2, rotary_mode)


def _samples() -> list[tuple[Tensor, Tensor, Tensor, str]]:
    return [
        (leaf(2, 6, 3, 8), leaf(1, 6, 1, 8), leaf(1, 6, 1, 8), "half"),
        (leaf(5, 2, 4, 8), leaf(5, 1, 1, 8), leaf(5, 1, 1, 8), "interleave"),
    ]


def _backward_samples() -> Samples:
    return [(torch.randn_like(x), x.detach(), r1, r2, mode) for x, r1, r2, mode in _samples()]


rotary_mul.spec(
    [
        Form(
            "input: *b d, r1: *#b d, r2: *#b d, rotate?: d d -> y: *b d",
            when=_is_bnsd,
            where=_chips_take_shard,
        ),
        Form("input: *b d, r1: *#b d, r2: *#b d, rotate?: d d -> y: *b d"),
    ],
    split="b",
    linear=["input", "r1 r2"],
    plain={"r1": _head_dims, "r2": _head_dims},
    requires=_require_valid_call,
    samples=_samples,
)

rotary_mul_backward.amend(_tables_need_grad, kernel=_with_table_gradients)
rotary_mul_backward.spec(
    [
        Form(
            "grad: *b d, input: *b d, r1: *#b d, r2: *#b d -> grad(input), grad(r1), grad(r2)",
            when=_is_bnsd,
            where=_chips_take_shard,
        ),
        Form("grad: *b d, input: *b d, r1: *#b d, r2: *#b d -> grad(input), grad(r1), grad(r2)"),
    ],
    split="b",
    linear=["grad", "input -> grad(r1) grad(r2)", "r1 r2 -> grad(input)"],
    plain={"r1": _head_dims, "r2": _head_dims},
    requires=_require_valid_call,
    samples=_backward_samples,
)

# The formulas


def _reorder(x: Tensor, mode: str, undo: bool = False) -> Tensor:
    """'interleave-half' first moves the even elements to the front. No other mode moves any."""
    if mode != "interleave-half":
        return x
    half = x.shape[-1] // 2
    return x.unflatten(-1, (2, half) if undo else (half, 2)).mT.flatten(-2)


def _rotate(x: Tensor, mode: str) -> Tensor:
    """Divide the last dim into blocks, and turn the halves (a, b) of each block into (-b, a)."""
    pairs = x.shape[-1] // 2
    blocks = {"interleave": pairs, "quarter": 2}.get(mode, 1)
    a, b = x.unflatten(-1, (blocks, 2, pairs // max(blocks, 1))).unbind(-2)
    return torch.stack((-b, a), -2).flatten(-3)


@rotary_mul.formula
def _forward(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Tensor | None = None
) -> Tensor:
    cos, sin = upcast(r1.to(input.dtype)), upcast(r2.to(input.dtype))
    if rotate is None:
        x = _reorder(upcast(input), rotary_mode)
        rotated = _rotate(x, rotary_mode)
    else:
        x = upcast(input)
        rotated = x @ upcast(rotate)
    return rotated.mul_(sin).addcmul_(x, cos)


@rotary_mul_backward.formula
def _backward(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str
) -> tuple[Tensor, Tensor, Tensor]:
    grad, cos, sin = (upcast(tensor.to(input.dtype)) for tensor in (grad, r1, r2))
    x = _reorder(upcast(input), rotary_mode)
    dx = _reorder(grad * cos - _rotate(grad * sin, rotary_mode), rotary_mode, undo=True)
    dr1 = (grad * x).sum_to_size(r1.shape)
    dr2 = (grad * _rotate(x, rotary_mode)).sum_to_size(r2.shape)
    return dx, dr1, dr2


# The derivative


@rotary_mul.derivative
def _derivative(
    grad_y: Tensor,
    input: Tensor,
    r1: Tensor,
    r2: Tensor,
    rotary_mode: str,
    rotate: Tensor | None = None,
) -> Gradients:
    if rotate is not None:
        raise NotImplementedError(f"npu::npu_rotary_mul: {_NO_GRADIENT}")
    dx, dr1, dr2 = rotary_mul_backward(grad_y, input, r1, r2, rotary_mode)
    return {"input": dx, "r1": dr1, "r2": dr2}


rotary_mul_backward.no_derivative()

# The chips. B, N, S and D are batch, heads, sequence and head width, and T is tokens.

#: For each mode and each layout of the input, the shapes of the tables that A2 and A3 take.
_TABLES: dict[str, dict[str, tuple[str, ...]]] = {
    "half": {
        "BNSD": ("11SD", "B1SD", "BNSD"),
        "BSND": ("1S1D", "BS1D", "BSND"),
        "SBND": ("S11D", "SB1D", "SBND"),
        "TND": ("T1D", "TND", "1ND", "11D"),
    },
    "interleave": {
        "BNSD": ("11SD",),
        "BSND": ("1S1D",),
        "SBND": ("S11D",),
        "TND": ("T1D", "1ND", "11D"),
    },
}


class _Reading(NamedTuple):
    """One way to read a call. No argument names the layout, and dims of size 1 can fit several."""

    mode: str
    table: str
    batch: int
    heads: int
    sequence: int
    width: int
    itemsize: int
    tables_need_grad: bool

    @property
    def rows(self) -> int:
        return self.batch * self.heads


def _readings(
    input: TensorLike, r1: TensorLike, r2: TensorLike, rotary_mode: str
) -> list[_Reading]:
    found = []
    for layout, tables in _TABLES[rotary_mode].items():
        if len(layout) != input.ndim:
            continue
        size = {"1": 1, "B": 1, "S": 1} | dict(zip(layout, input.shape, strict=True))
        for table in tables:
            if tuple(r1.shape) == tuple([size[letter] for letter in table]):
                sizes = size["B"], size["N"], size["S"], size["D"]
                need_grad = _tables_need_grad(r1, r2)
                found.append(_Reading(rotary_mode, table, *sizes, input.dtype.itemsize, need_grad))
    return found


def _has_one_position(input: TensorLike, r1: TensorLike) -> bool:
    return r1.ndim == input.ndim and all(size == 1 for size in r1.shape[:-1])


def _table_limit(mode: str, also_one_position: bool = False) -> Limit:
    def is_kept(input: TensorLike, r1: TensorLike, r2: TensorLike, rotary_mode: str) -> bool:
        if rotary_mode != mode or _readings(input, r1, r2, mode):
            return True
        return also_one_position and _has_one_position(input, r1)

    listed = [f"{'/'.join(tables)} for {layout}" for layout, tables in _TABLES[mode].items()]
    if also_one_position:
        listed.append("111D")
    return Limit(f"these tables in mode '{mode}': {', '.join(listed)}", is_kept, A2_AND_A3)


limits(
    [rotary_mul, rotary_mul_backward],
    float_dtypes("input"),  # the tables are cast to its dtype
    ndim_between("input", 3, 4),
    not_empty("input"),
    Limit("a last dim of at most 1024", lambda input: input.shape[-1] <= 1024, ONLY_950),
    Limit(
        "the modes 'half' and 'interleave'", lambda rotary_mode: rotary_mode in _TABLES, A2_AND_A3
    ),
    Limit(
        "a last dim of at most 896 in mode 'half'",
        lambda input, rotary_mode: rotary_mode != "half" or input.shape[-1] <= 896,
        A2_AND_A3,
    ),
    Limit("a last dim below 896", lambda input: input.shape[-1] < 896, A2_AND_A3, manual_only=True),
    _table_limit("interleave"),
)
limits(
    rotary_mul,
    _table_limit("half", also_one_position=True),
    Limit(
        "111D tables only if B, N or S is 1",
        lambda input, r1, r2, rotary_mode: bool(_readings(input, r1, r2, rotary_mode)),
        A2_AND_A3,
        manual_only=True,
    ),
    Limit("no 'rotate' matrix: it would ignore it", lambda rotate=None: rotate is None, ONLY_950),
)
limits(rotary_mul_backward, _table_limit("half"))


def _shares_one_table(call: _Reading) -> bool:
    """Whether, in BNSD and mode 'half', several rows of B * N use one [1, 1, S, D] table."""
    is_11sd = call.table == "11SD" or (call.table == "B1SD" and call.batch == 1)
    return call.mode == "half" and call.rows > 1 and is_11sd


def _is_aligned(call: _Reading) -> bool:
    return call.width // 2 * call.itemsize % 32 == 0


def _aligned_sequence_is_long_enough(call: _Reading) -> bool:
    if _shares_one_table(call) and _is_aligned(call):
        return call.rows <= 8 * call.sequence
    return True


def _unaligned_sequence_is_long_enough(call: _Reading) -> bool:
    if _shares_one_table(call) and not _is_aligned(call) and call.width < 80:
        return 2 * call.rows <= math.ceil(call.sequence / 48)  # it is spread over 48 cores at most
    return True


def _has_few_rows_for_table_gradients(call: _Reading) -> bool:
    return call.mode != "half" or not call.tables_need_grad or call.rows <= 1024


def _batch_is_below_sequence(call: _Reading) -> bool:
    if call.table == "B1SD" and min(call.batch, call.heads) > 1:
        return call.batch < call.sequence
    return True


def _has_few_interleaved_rows(call: _Reading) -> bool:
    return call.mode != "interleave" or call.rows < 1000


_SizeLimit = Callable[[_Reading], bool]


def _for_batches_of_heads(is_kept: _SizeLimit) -> _SizeLimit:
    """The code takes a table for 11SD only if both B and N are above 1."""
    return lambda call: min(call.batch, call.heads) == 1 or is_kept(call)


def _limit_sizes(op: Operator, size_limits: dict[str, _SizeLimit], manual_only: bool) -> None:
    """A call passes if any reading keeps all of these. If none does, the first one is reported."""

    def no_reading_passes(
        input: TensorLike, r1: TensorLike, r2: TensorLike, rotary_mode: str
    ) -> bool:
        readings = _readings(input, r1, r2, rotary_mode)
        for reading in readings:
            if all(is_kept(reading) for is_kept in size_limits.values()):
                return False
        return bool(readings)

    def first_reading_keeps(
        text: str, input: TensorLike, r1: TensorLike, r2: TensorLike, rotary_mode: str
    ) -> bool:
        return size_limits[text](_readings(input, r1, r2, rotary_mode)[0])

    added = [
        Limit(text, partial(first_reading_keeps, text), A2_AND_A3, manual_only)
        for text in size_limits
    ]
    limits(op, *added, when=no_reading_passes)


_SEQUENCE_LIMITS: dict[str, _SizeLimit] = {
    "11SD tables only if B * N <= 8 * S": _aligned_sequence_is_long_enough,
    "11SD tables, at this D, only if 2 * B * N <= ceil(S / 48)": _unaligned_sequence_is_long_enough,
}
_INTERLEAVE_LIMIT = {"B * N below 1000 in mode 'interleave'": _has_few_interleaved_rows}
_HALF_LIMIT: dict[str, _SizeLimit] = {
    "B and N below 1000": lambda call: call.mode != "half" or max(call.batch, call.heads) < 1000
}

_limit_sizes(
    rotary_mul,
    {
        f"{text}, or if B or N is 1": _for_batches_of_heads(is_kept)
        for text, is_kept in _SEQUENCE_LIMITS.items()
    },
    manual_only=False,
)
_limit_sizes(rotary_mul, _INTERLEAVE_LIMIT | _HALF_LIMIT | _SEQUENCE_LIMITS, manual_only=True)
_limit_sizes(
    rotary_mul_backward,
    _INTERLEAVE_LIMIT | {"B1SD tables in the backward op only if B < S": _batch_is_below_sequence},
    manual_only=False,
)
_limit_sizes(
    rotary_mul_backward,
    _HALF_LIMIT
    | {"B * N up to 1024 for the tables' gradients": _has_few_rows_for_table_gradients}
    | _SEQUENCE_LIMITS,
    manual_only=True,
)


@strict_kernel(rotary_mul_backward)
def _write_table_gradients_only_if_required(
    reference: Callable[[], tuple[Tensor, Tensor, Tensor]], r1: Tensor, r2: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dr1, dr2 = reference()
    if _tables_need_grad(r1, r2):
        return dx, dr1, dr2
    return dx, unwritten(dr1), unwritten(dr2)


def _backward_requiring_table_gradients(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The device writes dr1 and dr2 only if the tables that it is handed have `requires_grad`.

    Local tensors lose that flag, and so does any tensor in a compiled graph: hence an opaque op.
    """
    r1, r2 = r1.detach().requires_grad_(), r2.detach().requires_grad_()
    with torch.no_grad():
        return rotary_mul_backward(grad, input, r1, r2, rotary_mode)


def _backward_with_tables_fake(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str
) -> tuple[Tensor, Tensor, Tensor]:
    return input.new_empty(input.shape), input.new_empty(r1.shape), input.new_empty(r2.shape)


_backward_with_tables = helper_op(
    "rotary_mul_backward_with_tables(Tensor grad, Tensor input, Tensor r1, Tensor r2,"
    " str rotary_mode) -> (Tensor, Tensor, Tensor)",
    _backward_requiring_table_gradients,
    _backward_with_tables_fake,
)
