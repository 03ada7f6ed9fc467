"""The ops as torch-npu 2.13.0 declares them, with our names and dtypes for their outputs."""

from __future__ import annotations

import torch

from npu_sharding.library import declare

_TWO, _THREE = "(Tensor, Tensor)", "(Tensor, Tensor, Tensor)"
_FP32 = torch.float32

swiglu = declare("npu_swiglu(Tensor input, int dim=-1) -> Tensor", "y")
swiglu_backward = declare(
    "npu_swiglu_backward(Tensor grad_output, Tensor input, int dim=-1) -> Tensor", "dx"
)
