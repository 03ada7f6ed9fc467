"""Calls of the quantised matmuls, each with its result in float64.

The operands are made from values that every format holds exactly, and each value's scale is looked
up by its index. So the expected results owe nothing to the ops' own way of dequantising.
"""

from typing import NamedTuple

import torch

from npu_sharding.op_specs.quant.formats import HIFLOAT8, encode

FP32, BF16, FP16, INT32 = 6, 15, 5, 3
HIFLOAT8_CODE, E8M0_CODE, E2M1_CODE = 290, 293, 296
CODES = {"hifloat8": HIFLOAT8_CODE, "e2m1": E2M1_CODE}
#: In the order of e2m1's codes.
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
GROUP_SIZES = {"mx": [1, 1, 32], "blocks": [1, 128, 128], "squares": [128, 128, 128]}


class Example(NamedTuple):
    call: dict
    expected: torch.Tensor


def laid_out(tensor, transposed, dim=-2):
    """Copy it into a new tensor, or into the view of one with `dim` and the next exchanged."""
    if not transposed:
        return tensor.clone(memory_format=torch.contiguous_format)
    return laid_out(tensor.transpose(dim, dim + 1), False).transpose(dim, dim + 1)


def operand(format, shape, transposed=False):
    """Return a quantised tensor, and its values."""
    if format == "int8":
        values = torch.randint(-128, 128, shape)
        return laid_out(values.to(torch.int8), transposed), values.double()
    codes = torch.randint(16, shape)
    values = MAGNITUDES.to(codes.device)[codes % 8] * (1 - 2 * (codes // 8))
    if format == "e2m1":
        codes = codes.mT if transposed else codes
        packed = laid_out((codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), False)
        return packed.mT if transposed else packed, values.double()
    if format == "hifloat8":
        return laid_out(encode(values, HIFLOAT8), transposed), values.double()
    dtype = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[format]
    return laid_out(values.to(dtype), transposed), values.double()


def floats(*shape):
    return torch.randint(1, 32, shape) / 256


def scales_in_blocks(scaling, shapes, transposed, inner_index=None, inner_count=None):
    """Return the scale of each operand, and the factor of each value of each.

    `inner_index` says which scale along K each value has, if that is not just by its position.
    """
    (*left_batch, m, k), (*right_batch, _, n) = shapes
    height, width, depth = GROUP_SIZES[scaling]
    inner = torch.arange(k) // depth if inner_index is None else inner_index
    rows, columns = torch.arange(m)[:, None] // height, torch.arange(n) // width
    if scaling == "mx":
        count = inner_count or -(-k // 64)
        left = torch.randint(123, 128, (*left_batch, m, count, 2), dtype=torch.uint8)
        right = torch.randint(123, 128, (*right_batch, count, n, 2), dtype=torch.uint8)
        exponents = (
            left[..., rows, inner // 2, inner % 2],
            right[..., inner[:, None] // 2, columns, inner[:, None] % 2],
        )
        factors = [2.0 ** (exponent.double() - 127) for exponent in exponents]
    else:
        count = inner_count or -(-k // 128)
        left = floats(*left_batch, -(-m // height), count)
        right = floats(*right_batch, count, -(-n // width))
        factors = [left[..., rows, inner], right[..., inner[:, None], columns]]
    dim = -3 if scaling == "mx" else -2
    return laid_out(left, transposed[0], dim), laid_out(right, transposed[1], dim), factors


def matmul(scaling, formats, m, k, n, layout="NT", batch=((), ()), bias=None, result=FP32):
    """A call of npu_quant_matmul.

    Args:
        scaling: a key of `GROUP_SIZES`, or the two 1-D scales' lengths. The first may be None.
        formats: one for both operands, or one for each.
        layout: for each operand, "T" if it is a transposed view.
        bias: its dtype, if there is one.
    """
    formats = (formats.split() * 2)[:2]
    shapes, transposed = ((*batch[0], m, k), (*batch[1], k, n)), [c == "T" for c in layout]
    (x1, left), (x2, right) = map(operand, formats, shapes, transposed)
    call = {"x1": x1, "x2": x2, "output_dtype": result}
    call |= {"x1_dtype": CODES.get(formats[0]), "x2_dtype": CODES.get(formats[1])}
    if bias is not None:
        call["bias"] = torch.randint(-99, 99, (n,)).to(bias)
    if scaling in GROUP_SIZES:
        x1_scale, x2_scale, factors = scales_in_blocks(scaling, shapes, transposed)
        call["group_sizes"] = GROUP_SIZES[scaling]
        expected = (left * factors[0]) @ (right * factors[1])
    else:
        x1_scale, x2_scale = scaling[0] and floats(scaling[0]), floats(scaling[1])
        total = left @ right + (call["bias"] if bias == torch.int32 else 0)
        expected = total * x2_scale * (1 if x1_scale is None else x1_scale[:, None])
    if bias is not None and bias.is_floating_point:
        expected = expected + call["bias"]
    if scaling == "mx":
        call |= {"scale_dtype": E8M0_CODE, "pertoken_scale_dtype": E8M0_CODE}
    return Example(call | {"pertoken_scale": x1_scale, "scale": x2_scale}, expected)


def _grouped_call(scaling, formats, x, weight, x_scale, weight_scale, sizes, result):
    call = {"x": [x], "weight": [weight], "scale": [weight_scale], "output_dtype": result}
    call |= {"per_token_scale": None if x_scale is None else [x_scale], "split_item": 3}
    call |= {"x_dtype": CODES.get(formats[0]), "weight_dtype": CODES.get(formats[1])}
    if scaling == "mx":
        call |= {"scale_dtype": E8M0_CODE, "per_token_scale_dtype": E8M0_CODE}
    return call | {"group_list": torch.tensor(sizes).cumsum(0)}


def _group_of_each(sizes):
    return torch.tensor([group for group, size in enumerate(sizes) for _ in range(size)])


def by_rows(scaling, formats, sizes, k, n, layout="NN", bias=None, result=FP32):
    """A call of npu_grouped_matmul with group_type=0. `scaling` may be the two scales' shapes."""
    formats, group = (formats.split() * 2)[:2], _group_of_each(sizes)
    shapes, transposed = ((len(group), k), (len(sizes), k, n)), [c == "T" for c in layout]
    (x, left), (weight, right) = map(operand, formats, shapes, transposed)
    biases = torch.randint(-99, 99, (len(sizes), n)).to(bias or torch.float32)
    if scaling in GROUP_SIZES:
        x_scale, weight_scale, factors = scales_in_blocks(scaling, shapes, transposed)
        expected = torch.einsum("mk,mkn->mn", left * factors[0], (right * factors[1])[group])
    else:
        x_scale, weight_scale = scaling[0] and floats(*scaling[0]), floats(*scaling[1])
        expected = torch.einsum("mk,mkn->mn", left, right[group])
        if bias == torch.int32:
            expected = expected + biases[group]
        expected = expected * weight_scale.view(len(sizes), -1)[group]
        if x_scale is not None:
            is_for_rows = scaling[0] == (len(group),)
            expected = expected * (x_scale if is_for_rows else x_scale[group]).view(-1, 1)
    if bias is not None and bias.is_floating_point:
        expected = expected + biases[group]
    call = _grouped_call(scaling, formats, x, weight, x_scale, weight_scale, sizes, result)
    return Example(call | {"group_type": 0, "bias": None if bias is None else [biases]}, expected)


def by_inner_dim(scaling, formats, sizes, m, n, layout="TN", result=FP32):
    """A call of npu_grouped_matmul with group_type=2."""
    formats, group = (formats.split() * 2)[:2], _group_of_each(sizes)
    shapes, transposed = ((m, len(group)), (len(group), n)), [c == "T" for c in layout]
    (x, left), (weight, right) = map(operand, formats, shapes, transposed)
    if scaling in GROUP_SIZES:
        block, scales_in_block = (64, 2) if scaling == "mx" else (128, 1)
        start = torch.tensor([0, *sizes]).cumsum(0)[group]
        within_group = (torch.arange(len(group)) - start) // GROUP_SIZES[scaling][2]
        index = (start // block + group) * scales_in_block + within_group
        count = len(group) // block + len(sizes)
        x_scale, weight_scale, factors = scales_in_blocks(scaling, shapes, transposed, index, count)
    else:
        x_scale, weight_scale = floats(*scaling[0]), floats(*scaling[1])
        factors = [scale.view(len(sizes), -1)[group] for scale in (x_scale, weight_scale)]
        factors[0] = factors[0].T
    is_in_group = (group == torch.arange(len(sizes))[:, None]).double()
    expected = torch.einsum("gk,mk,kn->gmn", is_in_group, left * factors[0], right * factors[1])
    call = _grouped_call(scaling, formats, x, weight, x_scale, weight_scale, sizes, result)
    return Example(call | {"group_type": 2}, expected)


def added(example):
    """Turn a weight's gradient by `matmul` or `by_inner_dim` into the call that adds it."""
    call, total = example.call, torch.randint(-9, 9, example.expected.shape).float()
    if "group_list" in call:
        names = {"x": "x1", "weight": "x2", "per_token_scale": "x1_scale", "scale": "x2_scale"}
        new = {new_name: call[name][0] for name, new_name in names.items()}
        new |= {"group_list": call["group_list"], "x1_dtype": call["x_dtype"]}
        new["x2_dtype"] = call["weight_dtype"]
    else:
        new = {name: call.get(name) for name in ("x1", "x2", "x1_dtype", "x2_dtype", "group_sizes")}
        new |= {"x1_scale": call["pertoken_scale"], "x2_scale": call["scale"]}
    new |= dict.fromkeys(("x1_scale_dtype", "x2_scale_dtype"), call.get("scale_dtype"))
    return Example(new | {"input": total}, example.expected + total)


def op_for(call):
    npu = torch.ops.npu
    if "input" in call:
        return npu.npu_add_quant_gmm_ if "group_list" in call else npu.npu_add_quant_matmul_
    return npu.npu_grouped_matmul if "group_list" in call else npu.npu_quant_matmul


def run(call):
    result = op_for(call)(**call)
    return result[0] if isinstance(result, list) else result


def assert_result(actual, expected):
    """Within the rounding of the result's dtype, and of an fp32 sum of the largest terms."""
    epsilon = max(torch.finfo(actual.dtype).eps, 1e-6)
    largest = expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected, rtol=epsilon, atol=epsilon * largest)


F32, I32, SIZES = torch.float32, torch.int32, [3, 0, 2]
LONG_SIZES = [70, 0, 3, 130]
#: Each makes an `Example` that Ascend 950 takes. A K of 253 has aligned shards, the last ragged.
EXAMPLES = {
    "MX": lambda: matmul("mx", "e4m3 e5m2", 5, 255, 6, bias=F32),
    "MX, batches": lambda: matmul("mx", "e4m3", 3, 128, 2, "NN", ((4, 1), (2,))),
    "MX, transposed x1": lambda: matmul("mx", "e5m2", 4, 256, 4, "TN", result=BF16),
    "MX, one block": lambda: matmul("mx", "e4m3", 4, 64, 4, "TT"),
    "fp4 NT": lambda: matmul("mx", "e2m1", 3, 254, 4, "NT", bias=F32),
    "fp4 NN": lambda: matmul("mx", "e2m1", 3, 256, 8, "NN", ((2,), ())),
    "fp4 TN": lambda: matmul("mx", "e2m1", 8, 255, 6, "TN"),
    "fp4 TT": lambda: matmul("mx", "e2m1", 8, 256, 5, "TT", ((), (2,))),
    "blocks": lambda: matmul("blocks", "hifloat8", 5, 511, 255),
    "blocks, int8": lambda: matmul("blocks", "int8", 2, 256, 3, bias=F32, result=BF16),
    "squares": lambda: matmul("squares", "e4m3", 255, 256, 3, "TN", ((2,), ())),
    "rows": lambda: matmul((5, 4), "e4m3", 5, 7, 4, batch=((2,), (2,)), bias=F32),
    "rows, int8": lambda: matmul((5, 1), "int8", 5, 7, 4, bias=I32, result=BF16),
    "tensor": lambda: matmul((1, 1), "hifloat8", 5, 7, 4, "TN", result=FP16),
    "tensor and columns": lambda: matmul((1, 4), "e5m2", 5, 7, 4),
    "columns, int8": lambda: matmul((None, 4), "int8", 5, 7, 4, bias=F32, result=BF16),
    "experts, MX": lambda: by_rows("mx", "e4m3", SIZES, 253, 6),
    "experts, MX transposed": lambda: by_rows("mx", "e5m2 e4m3", SIZES, 256, 4, "NT"),
    "experts, fp4": lambda: by_rows("mx", "e2m1", SIZES, 256, 8, bias=F32),
    "experts, fp4 transposed": lambda: by_rows("mx", "e2m1", SIZES, 254, 5, "NT"),
    "experts, blocks": lambda: by_rows("blocks", "e4m3", SIZES, 511, 256, "NT"),
    "experts, int8": lambda: by_rows(((5,), (3, 4)), "int8", SIZES, 7, 4, bias=I32, result=BF16),
    "experts, int8 columns": lambda: by_rows((None, (3, 4)), "int8", SIZES, 7, 4, result=BF16),
    "experts, hifloat8": lambda: by_rows(((3,), (3,)), "hifloat8", SIZES, 7, 4),
    "experts, a row each": lambda: by_rows(((3,), (3, 1)), "e4m3", [2, 0, 1], 7, 4),
    "gradient, MX": lambda: by_inner_dim("mx", "e4m3 e5m2", LONG_SIZES, 5, 4),
    "gradient, blocks": lambda: by_inner_dim("blocks", "e4m3", LONG_SIZES, 4, 255),
    "gradient, hifloat8": lambda: by_inner_dim(((3,), (3,)), "hifloat8", SIZES, 5, 4),
    # On 4 ranks by columns, each shard's scales would have the shapes of scales in blocks.
    "gradient, rows": lambda: by_inner_dim(((3, 3), (3, 4)), "e4m3", SIZES, 3, 4),
    "add, MX": lambda: added(matmul("mx", "e4m3", 5, 255, 4, "TN")),
    "add, hifloat8": lambda: added(matmul((1, 1), "hifloat8", 5, 7, 4, "TN")),
    "add by groups, MX": lambda: added(by_inner_dim("mx", "e4m3", LONG_SIZES, 5, 4)),
    "add by groups": lambda: added(by_inner_dim(((3,), (3, 4)), "hifloat8", SIZES, 5, 4)),
}
