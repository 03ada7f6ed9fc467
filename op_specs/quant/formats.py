"""The number formats of quantised tensors, and the conversions between them and fp32.

torch has no dtype for some of them. Those are stored as integers, and an op's `int` argument says
what the bits mean. Values of 4 bits are packed along one dim, the lowest nibble first.
"""

from __future__ import annotations

import math
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

#: torch_npu's own numbers for dtypes, by their names in that package.
VENDOR_DTYPE_CODES = {
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}


class Format(NamedTuple):
    """A number format.

    Attributes:
        name: as messages call it.
        dtype: the dtype of the tensors in which the ops return it.
        values_per_element: how many values one element of such a tensor holds.
        largest: its largest finite value.
        round_modes: how `encode` can round to it. The first is the default.
    """

    name: str
    dtype: torch.dtype
    values_per_element: int
    largest: float
    round_modes: tuple[str, ...] = ("rint",)

    @property
    def largest_exponent(self) -> int:
        return math.floor(math.log2(self.largest))


INT8 = Format("int8", torch.int8, 1, 127.0)
INT4 = Format("int4", torch.int32, 8, 7.0)
E4M3 = Format("e4m3", torch.float8_e4m3fn, 1, 448.0)
E5M2 = Format("e5m2", torch.float8_e5m2, 1, 57344.0)
HIFLOAT8 = Format("hifloat8", torch.uint8, 1, 32768.0, ("round",))
E2M1 = Format("e2m1", torch.uint8, 2, 6.0, ("rint", "round", "floor"))
E1M2 = Format("e1m2", torch.uint8, 2, 1.75, ("rint", "round", "floor"))
E8M0 = Format("e8m0", torch.uint8, 1, 2.0**127, ("floor",))

FP8 = (E4M3, E5M2)
FP4 = (E2M1, E1M2)

_BY_CODE = {
    # A torch dtype that is passed for an `int` arrives as its ScalarType number.
    1: INT8,
    16: INT4,  # torch.quint4x2
    23: E5M2,
    24: E4M3,
    44: E8M0,
    45: E2M1,
    258: INT8,  # torch_npu.int8
    VENDOR_DTYPE_CODES["int4"]: INT4,
    VENDOR_DTYPE_CODES["hifloat8"]: HIFLOAT8,
    VENDOR_DTYPE_CODES["float8_e5m2"]: E5M2,
    VENDOR_DTYPE_CODES["float8_e4m3fn"]: E4M3,
    VENDOR_DTYPE_CODES["float8_e8m0fnu"]: E8M0,
    VENDOR_DTYPE_CODES["float4_e2m1fn_x2"]: E2M1,
    VENDOR_DTYPE_CODES["float4_e1m2fn_x2"]: E1M2,
}
# By name, since torch 2.7 has no fp4 dtype.
_BY_DTYPE_NAME = {
    "torch.int8": INT8,
    "torch.int32": INT4,
    "torch.quint4x2": INT4,
    "torch.float8_e4m3fn": E4M3,
    "torch.float8_e5m2": E5M2,
    "torch.float8_e8m0fnu": E8M0,
    "torch.float4_e2m1fn_x2": E2M1,
}


def format_of(code: int | torch.dtype | None, dtype: torch.dtype | None = None) -> Format:
    """Return the format that an op's argument names, or raise ValueError.

    Args:
        code: torch's or torch_npu's number for a dtype, or a torch dtype.
        dtype: the dtype of the tensor that `code` describes. It decides if there is no code.
    """
    if code is None:
        if str(dtype) not in _BY_DTYPE_NAME:
            raise ValueError(
                f"a tensor of {dtype} does not tell its quantised format. Pass one in the op's "
                "dtype argument, such as torch_npu.hifloat8 or torch_npu.float8_e8m0fnu."
            )
        return _BY_DTYPE_NAME[str(dtype)]
    format = _BY_DTYPE_NAME.get(str(code)) if isinstance(code, torch.dtype) else _BY_CODE.get(code)
    if format is None:
        raise ValueError(
            f"the dtype {code} is no quantised format. Pass torch.int8, torch.float8_e4m3fn, "
            f"torch.float8_e5m2, or one of torch_npu's {', '.join(VENDOR_DTYPE_CODES)}."
        )
    if dtype is not None and dtype.itemsize != format.dtype.itemsize:
        raise ValueError(
            f"a tensor of {dtype} cannot hold {format.name}. Pass a tensor of {format.dtype}."
        )
    return format


def decode(tensor: Tensor, format: Format, packed_dim: int = -1) -> Tensor:
    """Return the values that a tensor's bits stand for, in fp32.

    For a format of 4 bits, `packed_dim` grows by `format.values_per_element`.
    """
    tensor = tensor.view(format.dtype)
    if format == INT8:
        return tensor.float()
    if format.values_per_element > 1:
        codes = _unpack(tensor, format, packed_dim)
    else:
        codes = tensor.view(torch.uint8)
    # A table also serves fp8: on the CPU it is faster than torch's cast.
    table = torch.tensor(_values(format), dtype=torch.float32, device=tensor.device)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def encode(
    values: Tensor, format: Format, round_mode: str | None = None, packed_dim: int = -1
) -> Tensor:
    """Round values to a format, and return a tensor of `format.dtype`.

    As in the chips' casts, a value beyond the format's range saturates, and NaN gives 0. Only
    e8m0, in which scales report an overflow, keeps NaN.

    Args:
        values: a float tensor.
        format: the format to round to.
        round_mode: one of `format.round_modes`. "rint" rounds a tie to even and "round" away from
            zero, and "floor" rounds every value down.
        packed_dim: for a format of 4 bits, the dim that shrinks by `format.values_per_element`.
    """
    round_mode = round_mode or format.round_modes[0]
    require_round_mode(format, round_mode)
    values = values.float()
    if format == E8M0:
        return ((values.view(torch.int32) >> 23) & 0xFF).to(torch.uint8)
    values = values.nan_to_num(0.0)
    if format in FP8:
        return values.clamp_(-format.largest, format.largest).to(format.dtype)
    if format in (INT8, INT4):
        codes = values.round_().clamp_(-format.largest - 1, format.largest).to(format.dtype)
    else:
        codes = _round_by_table(values, format, round_mode)
    if format.values_per_element > 1:
        return _pack(codes, format, packed_dim)
    return codes


def require_packable(format: Format, size: int) -> None:
    """Raise ValueError unless a dim of this many values fills whole elements."""
    count = format.values_per_element
    if size % count:
        raise ValueError(
            f"{format.name} packs {count} values into an element, and the dim has {size}. "
            f"Pad it to a multiple of {count}."
        )


def require_round_mode(format: Format, round_mode: str) -> None:
    if round_mode not in format.round_modes:
        modes = " or ".join(map(repr, format.round_modes))
        raise ValueError(f"'round_mode' is {round_mode!r}. For {format.name}, pass {modes}.")


def _round_by_table(values: Tensor, format: Format, round_mode: str) -> Tensor:
    """Return the code of each value, for a format of a sign bit and a magnitude."""
    table = _values(format)
    sign_bit = len(table) // 2
    finite_codes = [code for code in range(sign_bit) if math.isfinite(table[code])]
    ascending_codes = sorted(finite_codes, key=table.__getitem__)
    steps = [table[code] for code in ascending_codes]
    midpoints = [(low + high) / 2 for low, high in pairwise(steps)]
    magnitudes = values.abs().contiguous()
    is_negative = values.signbit()

    def count_below(bounds: list[float], or_equal: bool) -> Tensor:
        return torch.bucketize(magnitudes, values.new_tensor(bounds), right=or_equal)

    if round_mode == "floor":
        toward_zero = count_below(steps[1:], or_equal=True)
        away_from_zero = count_below(steps[:-1], or_equal=False)
        step = torch.where(is_negative, away_from_zero, toward_zero)
    else:
        step = count_below(midpoints, or_equal=True)
    if round_mode == "rint":
        step = torch.where(step % 2 == 0, step, count_below(midpoints, or_equal=False))
    codes = values.new_tensor(ascending_codes, dtype=torch.uint8)[step]
    if format == HIFLOAT8:
        is_negative = is_negative & (step > 0)  # the code that would be -0 is its NaN
    return torch.where(is_negative, codes + sign_bit, codes)


def _nibble_shifts(tensor: Tensor, format: Format) -> Tensor:
    return 4 * torch.arange(format.values_per_element, dtype=format.dtype, device=tensor.device)


def _unpack(tensor: Tensor, format: Format, dim: int) -> Tensor:
    nibbles = (tensor.movedim(dim, -1).unsqueeze(-1) >> _nibble_shifts(tensor, format)) & 0xF
    return nibbles.flatten(-2).movedim(-1, dim)


def _pack(codes: Tensor, format: Format, dim: int) -> Tensor:
    size, count = codes.shape[dim], format.values_per_element
    require_packable(format, size)
    nibbles = codes.movedim(dim, -1).unflatten(-1, (size // count, count)) & 0xF
    packed = (nibbles << _nibble_shifts(codes, format)).sum(-1, dtype=format.dtype)
    return packed.movedim(-1, dim)


@cache
def _values(format: Format) -> tuple[float, ...]:
    """Return the value of each code."""
    if format == INT4:
        return (*range(8), *range(-8, 0))
    if format == E8M0:
        return (*(2.0 ** (code - 127) for code in range(255)), math.nan)
    if format == HIFLOAT8:
        magnitudes = [_hifloat8_magnitude(code) for code in range(128)]
        return (*magnitudes, math.nan, *(-magnitude for magnitude in magnitudes[1:]))
    if format == E4M3:
        magnitudes = [*_magnitudes(127, mantissa_bits=3, bias=7), math.nan]
    elif format == E5M2:
        magnitudes = [*_magnitudes(124, mantissa_bits=2, bias=15), math.inf, *[math.nan] * 3]
    elif format == E2M1:
        magnitudes = _magnitudes(8, mantissa_bits=1, bias=1)
    else:
        magnitudes = _magnitudes(8, mantissa_bits=2, bias=1)
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


def _magnitudes(count: int, mantissa_bits: int, bias: int) -> list[float]:
    """Return the first values of a format that is laid out as IEEE floats are."""
    magnitudes = []
    for code in range(count):
        exponent, mantissa = divmod(code, 2**mantissa_bits)
        fraction = mantissa / 2**mantissa_bits
        if exponent == 0:
            magnitudes.append(fraction * 2.0 ** (1 - bias))
        else:
            magnitudes.append((1 + fraction) * 2.0 ** (exponent - bias))
    return magnitudes


def _hifloat8_magnitude(code: int) -> float:
    """Return the value of the 7 bits after the sign.

    A prefix says how many bits the exponent has, and the mantissa has the rest. The exponent is
    a sign and a magnitude, whose leading 1 is not stored.
    """
    if code == 0:
        return 0.0
    if code < 8:
        return 2.0 ** (code - 23)
    if code == 0b1101111:
        return math.inf
    bits = f"{code:07b}"
    exponent_widths = {"0001": 0, "001": 1, "01": 2, "10": 3, "11": 4}
    prefix = next(prefix for prefix in exponent_widths if bits.startswith(prefix))
    mantissa_start = len(prefix) + exponent_widths[prefix]
    exponent_bits, mantissa_bits = bits[len(prefix) : mantissa_start], bits[mantissa_start:]
    exponent = 0
    if exponent_bits:
        sign = -1 if exponent_bits[0] == "1" else 1
        exponent = sign * int("1" + exponent_bits[1:], 2)
    return (1 + int(mantissa_bits, 2) / 2 ** len(mantissa_bits)) * 2.0**exponent
