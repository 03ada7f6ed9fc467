"""The number formats, against the ml_dtypes and en_dtypes packages."""

import numpy as np
import pytest
import torch

from npu_sharding.op_specs.quant import formats
from npu_sharding.op_specs.quant.formats import decode, encode, format_of

THEIR_DTYPES = {
    formats.INT8: ("numpy", "int8"),
    formats.INT4: ("ml_dtypes", "int4"),
    formats.E4M3: ("ml_dtypes", "float8_e4m3fn"),
    formats.E5M2: ("ml_dtypes", "float8_e5m2"),
    formats.HIFLOAT8: ("en_dtypes", "hifloat8"),
    formats.E2M1: ("ml_dtypes", "float4_e2m1fn"),
    formats.E1M2: ("en_dtypes", "float4_e1m2"),
    formats.E8M0: ("ml_dtypes", "float8_e8m0fnu"),
}
ALL_FORMATS = list(THEIR_DTYPES)
VALUE_FORMATS = [format for format in ALL_FORMATS if format != formats.E8M0]


def each(chosen):
    return pytest.mark.parametrize("format", chosen, ids=lambda format: format.name)


def their_dtype(format):
    package, name = THEIR_DTYPES[format]
    return getattr(pytest.importorskip(package), name)


def all_codes(format):
    return np.arange(256 if format.values_per_element == 1 else 16, dtype=np.uint8)


def stored(codes, format):
    """One code in each byte, as numpy has them, becomes a tensor as the ops store it."""
    if format.values_per_element > 1:
        codes = (codes[::2] & 15) | (codes[1::2] << 4)
    return torch.from_numpy(codes).view(format.dtype)


def finite_values(format):
    values = all_codes(format).view(their_dtype(format)).astype(np.float32)
    return np.unique(values[np.isfinite(values)])


def hard_values(format):
    """Each value and each tie, subnormal ones too, with the fp32 numbers on both sides of it."""
    values = finite_values(format)
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return np.tile(points.clip(values[0], values[-1]), 8)


@each(ALL_FORMATS)
def test_every_code_decodes_to_their_value(format):
    codes = all_codes(format)
    expected = codes.view(their_dtype(format)).astype(np.float32)
    decoded = decode(stored(codes, format), format).numpy()
    np.testing.assert_array_equal(decoded, expected)
    assert (np.signbit(decoded) == np.signbit(expected))[expected == 0].all()
    assert format.largest == finite_values(format)[-1]


@each(VALUE_FORMATS)
def test_values_and_ties_round_to_their_codes(format):
    values = hard_values(format)
    # numpy's cast to an integer truncates.
    rounded = np.rint(values) if format in (formats.INT8, formats.INT4) else values
    expected = stored(rounded.astype(their_dtype(format)).view(np.uint8), format)
    encoded = encode(torch.from_numpy(values), format)
    assert encoded.dtype == format.dtype
    assert torch.equal(encoded.view(torch.uint8), expected.view(torch.uint8))


@each(formats.FP4)
def test_floor_takes_the_value_below_and_round_takes_a_tie_away_from_zero(format):
    steps = finite_values(format).astype(np.float64).tolist()
    values = hard_values(format).tolist()
    below = [max(step for step in steps if step <= x) for x in values]
    nearest = [min(steps, key=lambda step, x=x: (abs(step - x), -abs(step))) for x in values]
    assert decode(encode(torch.tensor(values), format, "floor"), format).tolist() == below
    assert decode(encode(torch.tensor(values), format, "round"), format).tolist() == nearest


@each(VALUE_FORMATS)
def test_large_values_saturate_and_nan_gives_zero(format):
    lowest, *_, highest = finite_values(format).tolist()
    values = [highest * 1.3, 1e30, torch.inf, lowest * 1.3, -1e30, -torch.inf, torch.nan, 0]
    expected = [highest] * 3 + [lowest] * 3 + [0, 0]
    assert decode(encode(torch.tensor(values), format), format).tolist() == expected


def test_a_scale_rounds_down_to_a_power_of_two():
    codes = all_codes(formats.E8M0)
    powers = torch.from_numpy(codes.view(their_dtype(formats.E8M0)).astype(np.float32))
    assert encode(powers, formats.E8M0).tolist() == codes.tolist()
    assert encode(powers * 1.99, formats.E8M0).tolist() == codes.tolist()
    assert encode(torch.tensor([0, torch.inf]), formats.E8M0).tolist() == [0, 255]


def test_nibbles_are_packed_along_the_given_dim():
    values = torch.tensor([[0.5, 1.0, -6.0], [2.0, 0.0, 3.0]])
    packed = torch.tensor([[0x41, 0x02, 0x5F]], dtype=torch.uint8)
    assert torch.equal(encode(values, formats.E2M1, packed_dim=0), packed)
    assert torch.equal(decode(packed, formats.E2M1, packed_dim=0), values)
    assert torch.equal(decode(packed.t(), formats.E2M1), values.t())
    with pytest.raises(ValueError, match="Pad it to a multiple of 2"):
        encode(values, formats.E2M1)


@each(ALL_FORMATS)
@pytest.mark.parametrize(("device", "rows"), [("meta", 3), ("cpu", 0)])
def test_tensors_without_values_keep_their_shapes(format, device, rows):
    encoded = encode(torch.empty(rows, 16, device=device), format)
    assert (encoded.shape, encoded.dtype) == ((rows, 16 // format.values_per_element), format.dtype)
    decoded = decode(encoded, format)
    assert (decoded.shape, decoded.dtype) == ((rows, 16), torch.float32)


def test_a_format_is_named_by_either_number_or_by_the_tensors_dtype():
    assert format_of(24) == format_of(292) == format_of(None, torch.float8_e4m3fn) == formats.E4M3
    assert format_of(23) == format_of(291) == format_of(torch.float8_e5m2) == formats.E5M2
    assert format_of(290, torch.uint8) == formats.HIFLOAT8
    with pytest.raises(ValueError, match="does not tell its quantised format"):
        format_of(None, torch.uint8)
    with pytest.raises(ValueError, match="no quantised format"):
        format_of(15)
    with pytest.raises(ValueError, match="cannot hold hifloat8"):
        format_of(290, torch.bfloat16)
