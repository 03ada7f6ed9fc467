"""The ops as torch-npu 2.13.0 declares them, with our names and dtypes for their outputs."""

from __future__ import annotations

from typing import Any

import torch

from npu_sharding.library import declare

from ._common import DTYPES

_TWO, _THREE = "(Tensor, Tensor)", "(Tensor, Tensor, Tensor)"
_FP32 = torch.float32

_NORM = "Tensor gamma, float epsilon=1e-06)"
rms_norm = declare(f"npu_rms_norm(Tensor input, {_NORM} -> {_TWO}", "y rstd", rstd=_FP32)
gemma_rms_norm = declare(
    f"npu_gemma_rms_norm(Tensor input, {_NORM} -> {_TWO}", "y rstd", rstd=_FP32
)
add_rms_norm = declare(
    f"npu_add_rms_norm(Tensor x1, Tensor x2, {_NORM} -> {_THREE}", "y rstd x", rstd=_FP32
)
rms_norm_backward = declare(
    f"npu_rms_norm_backward(Tensor dy, Tensor input, Tensor gamma, Tensor rstd) -> {_TWO}",
    "dx dgamma",
    dgamma=_FP32,
)

_ROTARY = "Tensor input, Tensor r1, Tensor r2, str rotary_mode='half'"
rotary_mul = declare(f"npu_rotary_mul({_ROTARY}, Tensor? rotate=None) -> Tensor", "y")
rotary_mul_backward = declare(
    f"npu_rotary_mul_backward(Tensor grad, {_ROTARY}) -> {_THREE}",
    "dx dr1 dr2",
    dr1="input",
    dr2="input",
)

swiglu = declare("npu_swiglu(Tensor input, int dim=-1) -> Tensor", "y")
swiglu_backward = declare(
    "npu_swiglu_backward(Tensor grad_output, Tensor input, int dim=-1) -> Tensor", "dx"
)

fast_gelu = declare("fast_gelu(Tensor input) -> Tensor", "y")
npu_fast_gelu = declare("npu_fast_gelu(Tensor input) -> Tensor", "y")
fast_gelu_backward = declare("npu_fast_gelu_backward(Tensor grad, Tensor input) -> Tensor", "dx")
_GELU = 'Tensor input, *, str approximate="none") -> Tensor'
gelu = declare(f"npu_gelu({_GELU}", "y")
gelu_backward = declare(
    f"npu_gelu_backward(Tensor grad_output, {_GELU}",
    "dx",
    dx=lambda grad_output, input: torch.promote_types(grad_output.dtype, input.dtype),
)
_GEGLU = "int dim=-1, int approximate=1, bool activate_left=False)"
geglu = declare(f"npu_geglu(Tensor input, {_GEGLU} -> {_TWO}", "y gelu")
geglu_grad = declare(
    f"npu_geglu_grad(Tensor grad_output, Tensor input, Tensor gelu, {_GEGLU} -> Tensor", "dx"
)

masked_softmax = declare(
    "npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False)"
    " -> Tensor",
    "y",
)
masked_softmax_backward = declare(
    "npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar scale,"
    " bool fixed_triu_mask) -> Tensor",
    "dx",
)


def cast_target(dtype: Any) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) and dtype not in DTYPES:
        raise NotImplementedError("the reference of the casts covers torch's own dtypes only.")
    return DTYPES.get(dtype, dtype)


cast = declare(
    "npu_dtype_cast(Tensor input, int dtype, int? input_dtype=None) -> Tensor", "y", y=cast_target
)
inner_cast = declare(
    "_npu_dtype_cast(Tensor input, ScalarType dtype) -> Tensor", "y", y=cast_target
)
cast_backward = declare(
    "npu_dtype_cast_backward(Tensor grad, ScalarType dtype, int? grad_dtype=None,"
    " int? input_dtype=None) -> Tensor",
    "dx",
    dx=cast_target,
)
inner_cast_backward = declare(
    "_npu_dtype_cast_backward(Tensor grad, ScalarType dtype) -> Tensor", "dx", dx=cast_target
)
cast_into = declare("npu_dtype_cast_(Tensor(a!) input, Tensor src) -> Tensor(a!)", "y")

_PADDED = "bool padded_mode=False"
permute = declare(
    f"npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None, {_PADDED})"
    f" -> {_TWO}",
    "permuted sorted_indices",
    sorted_indices=torch.int32,
)
permute_grad = declare(
    "npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, Tensor indices,"
    f" Tensor sorted_indices, {_PADDED}) -> Tensor",
    "grad_tokens",
)
permute_grad_v2 = declare(
    "npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices,"
    f" SymInt tokens_size_0, ScalarType tokens_dtype, SymInt num_topK, {_PADDED}) -> Tensor",
    "grad_tokens",
    grad_tokens="tokens_dtype",
)

_PROBS = f"Tensor? probs=None, {_PADDED}, int[]? restore_shape=None"
_UNPERMUTE = f"npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, {_PROBS})"
unpermute = declare(f"{_UNPERMUTE} -> Tensor", "y")
inner_unpermute = declare(
    f"_{_UNPERMUTE} -> (Tensor unpermuted_tokens, Tensor permuted_tokens_for_backward)", "y saved"
)
unpermute_grad = declare(
    "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens,"
    f" Tensor sorted_indices, {_PROBS}) -> {_TWO}",
    "grad_rows grad_probs",
)
unpermute_grad_v2 = declare(
    "npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices,"
    f" SymInt permuted_tokens_size_0, ScalarType permuted_tokens_dtype, {_PROBS},"
    f" Tensor? permuted_tokens=None) -> {_TWO}",
    "grad_rows grad_probs",
    grad_rows="permuted_tokens_dtype",
)

_PAD = "bool drop_and_pad"
permute_by_map = declare(
    "npu_moe_token_permute_with_routing_map(Tensor tokens, Tensor routing_map, *,"
    f" Tensor? probs=None, int? num_out_tokens=None, {_PAD}=False) -> {_THREE}",
    "rows row_probs sorted_indices",
    row_probs="probs",
    sorted_indices=torch.int32,
)
permute_by_map_grad = declare(
    "npu_moe_token_permute_with_routing_map_grad(Tensor permuted_token_out_grad,"
    " Tensor? probs_grad, Tensor sorted_indices, Tensor routing_map, SymInt experts_num,"
    f" SymInt tokens_num, {_PAD}) -> {_TWO}",
    "grad_tokens grad_probs",
    grad_probs="probs_grad",
)
_BY_MAP = (
    "npu_moe_token_unpermute_with_routing_map(Tensor permuted_tokens, Tensor sorted_indices,"
    f" int[] restore_shape, *, Tensor? probs=None, Tensor? routing_map=None, {_PAD}=False)"
)
unpermute_by_map = declare(f"{_BY_MAP} -> Tensor", "y")
inner_unpermute_by_map = declare(
    f"_{_BY_MAP} -> (Tensor, Tensor, Tensor, Tensor)",
    "y out_index token_ids row_probs",
    out_index=torch.int32,
    token_ids=torch.int32,
    row_probs="probs",
)
unpermute_by_map_grad = declare(
    "npu_moe_token_unpermute_with_routing_map_grad(Tensor unpermuted_tokens_grad, Tensor out_index,"
    " Tensor permuted_token_id, Tensor? routing_map, Tensor? permuted_tokens, Tensor? probs,"
    f" {_PAD}, int[] restore_shape) -> {_TWO}",
    "grad_rows grad_probs",
    grad_probs="unpermuted_tokens_grad",
)

_LOSS = (
    "str reduction='mean', int ignore_index=-100, float label_smoothing=0.0,"
    " float lse_square_scale_for_zloss=0.0"
)
cross_entropy = declare(
    f"npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, {_LOSS},"
    " bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)",
    "loss log_prob zloss lse_for_zloss",
)
cross_entropy_backward = declare(
    "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target,"
    f" Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, {_LOSS})"
    " -> Tensor",
    "grad_input",
    grad_input="grad_loss",
)

_GROUPED = (
    "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,"
    " Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,"
    " Tensor[]? per_token_scale=None, {}? group_list=None, Tensor[]? activation_input=None,"
    " Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None,"
    " int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, {})"
    " -> Tensor[]"
)
_TUNED = (
    "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, int? weight_dtype=None,"
    " int? scale_dtype=None, int? per_token_scale_dtype=None"
)
grouped_matmul = declare("npu_grouped_matmul" + _GROUPED.format("Tensor", _TUNED), "y")
grouped_matmul_add = declare(
    "npu_grouped_matmul_add_(Tensor(a!) input, Tensor x, Tensor weight, Tensor group_list, *,"
    " bool transpose_x=True, bool transpose_weight=False, int group_type=2,"
    " int? group_list_type=0) -> Tensor(a!)",
    "y",
)
grouped_matmul_by_list = declare(
    "npu_grouped_matmul.List" + _GROUPED.format("int[]", "ScalarType? output_dtype=None"), "y"
)
