"""What the chips take of the ops that communicate, and which of their calls are invalid.

Each call runs on one rank, whatever number of ranks it names. tests/distributed has their results.
"""

from contextlib import nullcontext

import pytest
import torch
from support.calls import npu
from support.device_kernels import chip_kernels, stand_in_kernels

from npu_sharding._tools.prove.communication import alone

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
GATHER, SCATTER = npu.npu_all_gather_base_mm, npu.npu_mm_reduce_scatter_base
QUANT_GATHER, QUANT_SCATTER = npu.npu_all_gather_quant_mm, npu.npu_quant_mm_reduce_scatter


@pytest.fixture(autouse=True)
def _alone():
    with alone():
        yield


def product(op, k=256, ranks=2, dtype=BF16, transposed=False, **options):
    x = torch.ones(k, 128, dtype=dtype).t() if transposed else torch.ones(128, k, dtype=dtype)
    if dtype == torch.int8:
        options = {"x2_scale": torch.ones(1, 2), "comm_mode": "aiv"} | options
    elif dtype == FP8:
        options = {"x1_scale": torch.ones(1), "x2_scale": torch.ones(1), "y_dtype": BF16} | options
    return op(x, torch.ones(k, 2, dtype=dtype), "tp", ranks, **options)


def all_reduce(dtype=BF16, **options):
    x = torch.ones(4, 4, dtype=dtype)
    return npu.npu_mm_all_reduce_base(x, x, "tp", **options)


def experts(ranks=8, dtype=BF16, experts=1):
    """On one rank, all counts are those of its own experts."""
    counts = [1] * (ranks * experts)
    x, weight = torch.ones(len(counts), 2, dtype=dtype), torch.ones(experts, 2, 2, dtype=dtype)
    return npu.npu_alltoallv_gmm(x, weight, "ep", ranks, counts, counts)


@pytest.mark.parametrize("op", [GATHER, SCATTER, QUANT_GATHER, QUANT_SCATTER], ids=str)
@pytest.mark.parametrize(
    ("chips", "change", "message"),
    [
        ("A2 A3 950", {"dtype": torch.float32}, "fp16 or bf16"),
        ("A2 A3 950", {"ranks": 128}, "ranks"),
        ("A2 A3 950", {"transposed": True}, "no transposed view as 'input'"),
        ("950", {"k": 255}, "a k from 256"),
    ],
    ids=str,
)
def test_limits_of_every_gather_and_scatter(op, chips, change, message):
    for chip in chips.split():
        with chip_kernels(chip):
            product(op)
            with pytest.raises(RuntimeError, match=f"{chip} refuses .*{message}"):
                product(op, **change)


@pytest.mark.parametrize(
    ("call", "takes", "refuses", "message"),
    [
        (lambda: product(GATHER, ranks=16), "A3", "A2", "at most 8 ranks"),
        (lambda: product(GATHER, dtype=torch.int8), "A2", "950", "no int8"),
        (lambda: product(QUANT_SCATTER, dtype=FP8), "950", "A3", "no fp8"),
        (lambda: product(SCATTER, k=255), None, "A2", "a k from 256"),
        (lambda: product(SCATTER, dtype=torch.int8, comm_mode=None), None, "A2", "only with"),
        (all_reduce, "A2", "A3", "no call of this op"),
        (lambda: all_reduce(torch.float32), None, "950", "all tensors in fp16"),
    ],
)
def test_limits_of_some_chips(call, takes, refuses, message):
    with chip_kernels(takes) if takes else nullcontext():
        call()
    with chip_kernels(refuses), pytest.raises(RuntimeError, match=f"refuses .*{message}"):
        call()


def test_a_bias_that_is_not_zero_warns_on_a2():
    with stand_in_kernels("A2"), pytest.warns(UserWarning, match="a bias of zeros"):
        y = product(SCATTER, bias=torch.full([2], 2, dtype=BF16))
    assert y[0].tolist() == [258, 258]


@pytest.mark.parametrize(
    ("chip", "change", "message"),
    [
        ("A2", {}, "no call of this op"),
        ("A3", {"ranks": 4}, "from 8 to 128"),
        ("950", {"ranks": 3}, "a power of 2"),
        ("950", {"dtype": torch.float32}, "fp16 or bf16"),
        ("950", {"experts": 33}, "at most 256 experts"),
    ],
)
def test_limits_of_the_all_to_all(chip, change, message):
    with chip_kernels(chip), pytest.raises(RuntimeError, match=f"{chip} refuses .*{message}"):
        experts(**change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: product(GATHER, gather_index=1), "Pass gather_index=0"),
        (lambda: product(SCATTER, reduce_op="avg"), "Pass 'sum'"),
        (lambda: product(SCATTER, ranks=3), "Pad it to a multiple of 3"),
        (lambda: product(GATHER, bias=torch.ones(4)), r"'bias' is \[4\]"),
        (lambda: product(GATHER, dtype=torch.int8, x2_scale=None), "Pass 'x2_scale'"),
        (lambda: product(QUANT_GATHER, dtype=FP8, y_dtype=None), "Pass 'y_dtype'"),
        (lambda: product(QUANT_SCATTER, amax_output=True), "no chip quantises the result"),
        (lambda: all_reduce(reduce_op="max"), "Pass 'sum'"),
    ],
)
def test_a_bad_call_names_the_fix(call, message):
    with pytest.raises(ValueError, match=message):
        call()
