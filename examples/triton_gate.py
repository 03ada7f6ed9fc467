"""A Triton kernel, y = silu(x) * gate, made DTensor-capable: as a function, and as an op.

npu-sharding check examples/triton_gate.py --device cuda
TRITON_INTERPRET=1 npu-sharding check examples/triton_gate.py
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import custom_op

import npu_sharding

SUB_BLOCK = 1024  # small enough for a core's on-chip buffer


@triton.jit
def forward_kernel(x_at, gate_at, y_at, size, per_core, SUB_BLOCK: tl.constexpr):
    for start in range(0, per_core, SUB_BLOCK):
        i = tl.program_id(0).to(tl.int64) * per_core + start + tl.arange(0, SUB_BLOCK)
        x = tl.load(x_at + i, i < size, 0).to(tl.float32)
        gate = tl.load(gate_at + i, i < size, 0).to(tl.float32)
        tl.store(y_at + i, x * tl.sigmoid(x) * gate, i < size)


@triton.jit
def backward_kernel(dy_at, x_at, gate_at, dx_at, dgate_at, size, per_core, SUB_BLOCK: tl.constexpr):
    for start in range(0, per_core, SUB_BLOCK):
        i = tl.program_id(0).to(tl.int64) * per_core + start + tl.arange(0, SUB_BLOCK)
        dy = tl.load(dy_at + i, i < size, 0).to(tl.float32)
        x = tl.load(x_at + i, i < size, 0).to(tl.float32)
        gate = tl.load(gate_at + i, i < size, 0).to(tl.float32)
        s = tl.sigmoid(x)
        tl.store(dx_at + i, dy * gate * s * (1 + x * (1 - s)), i < size)
        tl.store(dgate_at + i, dy * x * s, i < size)


def count_cores(device: torch.device) -> int:
    if device.type == "cpu":
        return 2
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    # Ascend reports the first of these, and CUDA the second.
    return properties.get("num_vectorcore") or properties["multiprocessor_count"]


def launch(kernel, inputs: list[Tensor], results: int) -> list[Tensor]:
    """Run `kernel` on the inputs, and return its `results` outputs.

    The grid has one program for each core, as Triton-Ascend advises: a larger one runs in rounds.
    """
    x = inputs[0]
    if any(tensor.shape != x.shape for tensor in inputs):
        raise ValueError("the tensors differ in shape. Pass them with one.")
    inputs = [tensor.contiguous() for tensor in inputs]
    outputs = [x.new_empty(x.shape) for _ in range(results)]
    cores = count_cores(x.device)
    per_core = triton.cdiv(x.numel(), cores * SUB_BLOCK) * SUB_BLOCK
    kernel[(cores,)](*inputs, *outputs, x.numel(), per_core, SUB_BLOCK)
    return outputs


class SiluGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        ctx.save_for_backward(x, gate)
        return launch(forward_kernel, [x, gate], 1)[0]

    @staticmethod
    def backward(ctx, dy):
        return tuple(launch(backward_kernel, [dy, *ctx.saved_tensors], 2))


@npu_sharding.sharded("x: *b, gate: *b -> y: *b", split="b", linear="gate")
def gated(x: Tensor, gate: Tensor) -> Tensor:
    return SiluGate.apply(x, gate)


# The same kernels as registered ops, which need fake kernels and a spec for the backward op.


@custom_op("example::silu_gate", mutates_args=())
def silu_gate(x: Tensor, gate: Tensor) -> Tensor:
    return launch(forward_kernel, [x, gate], 1)[0]


@custom_op("example::silu_gate_backward", mutates_args=())
def silu_gate_backward(dy: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    return tuple(launch(backward_kernel, [dy, x, gate], 2))


silu_gate.register_fake(lambda x, gate: x.new_empty(x.shape))
silu_gate_backward.register_fake(lambda dy, x, gate: (x.new_empty(x.shape), x.new_empty(x.shape)))
silu_gate.register_autograd(
    lambda ctx, dy: silu_gate_backward(dy, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

npu_sharding.spec(
    silu_gate, "x: *b, gate: *b -> y: *b", split="b", linear="gate", backward=silu_gate_backward
)
