"""A linear layer and a product of experts in MXFP8. Both run on tensors and on DTensors.

Each of their three matmuls quantises its two operands along the dim that it sums over. The
quantisers have no derivative, so the backward pass is written out. See docs/quantised.md.
"""

import torch
from torch import nn

import npu_sharding  # noqa: F401  (it defines the ops where torch_npu is not installed)

npu = torch.ops.npu
FP8 = torch.float8_e4m3fn
E8M0 = 293  # torch_npu.float8_e8m0fnu. The scales come as uint8, and this says what they are


def quantise(tensor, axis):
    """Return the values and the scales. In training, the kernels take 16-bit floats."""
    return npu.npu_dynamic_mx_quant(tensor.bfloat16(), axis=axis, dst_type=FP8, scale_alg=1)


def quantise_by_expert(rows, ends):
    """Quantise along the rows, in blocks that begin anew with each expert."""
    return npu.npu_grouped_dynamic_mx_quant(rows.bfloat16(), ends.int(), dst_type=FP8)


def transposed(operand):
    """A transposed view asks the matmul to transpose. The scales must be transposed alike."""
    values, scales = operand
    return values.transpose(-2, -1), scales.transpose(-3, -2)


def matmul(left, right, dtype):
    (x1, x1_scale), (x2, x2_scale) = left, right
    return npu.npu_quant_matmul(
        x1,
        x2,
        x2_scale,
        pertoken_scale=x1_scale,
        scale_dtype=E8M0,
        pertoken_scale_dtype=E8M0,
        group_sizes=[1, 1, 32],
        output_dtype=dtype,
    )


def grouped_matmul(left, right, ends, group_type, dtype):
    (x, x_scale), (weight, weight_scale) = left, right
    (product,) = npu.npu_grouped_matmul(
        [x],
        [weight],
        scale=[weight_scale],
        per_token_scale=[x_scale],
        scale_dtype=E8M0,
        per_token_scale_dtype=E8M0,
        group_list=ends,
        group_type=group_type,
        split_item=3,
        output_dtype=dtype,
    )
    return product


class LinearProduct(torch.autograd.Function):
    """x @ weight.T, for a 2-D `x`."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return matmul(quantise(x, -1), transposed(quantise(weight, -1)), x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad_x = matmul(quantise(grad, -1), quantise(weight, -2), x.dtype)
        grad_weight = matmul(transposed(quantise(grad, -2)), quantise(x, -2), weight.dtype)
        return grad_x, grad_weight


class ExpertProduct(torch.autograd.Function):
    """Each row times its expert's matrix. `ends` has the end of each expert's rows."""

    @staticmethod
    def forward(ctx, rows, weight, ends):
        ctx.save_for_backward(rows, weight, ends)
        return grouped_matmul(quantise(rows, -1), quantise(weight, -2), ends, 0, rows.dtype)

    @staticmethod
    def backward(ctx, grad):
        rows, weight, ends = ctx.saved_tensors
        operands = quantise(grad, -1), transposed(quantise(weight, -1))
        grad_rows = grouped_matmul(*operands, ends, 0, rows.dtype)
        operands = transposed(quantise_by_expert(rows, ends)), quantise_by_expert(grad, ends)
        return grad_rows, grouped_matmul(*operands, ends, 2, weight.dtype), None


class Linear(nn.Linear):
    def forward(self, x):
        y = LinearProduct.apply(x.flatten(0, -2), self.weight)
        y = y.view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias
