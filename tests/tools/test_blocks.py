"""`check` and `draft` on dims in blocks, and `check` on kernels that communicate."""

import pytest
import torch
import torch.nn.functional as F
from support import quantised_ops as q
from support.calls import npu
from torch import Tensor

from npu_sharding import check, draft, sharded, spec
from npu_sharding._planning import plan
from npu_sharding._tools.cli import main
from npu_sharding.library import communicator


def centre_blocks(x, block: int = 64):
    """No tensor counts its blocks."""
    padded = F.pad(x, (0, -x.shape[1] % block)).unflatten(1, (-1, block))
    return (padded - padded.amax(2, keepdim=True)).flatten(1)[:, : x.shape[1]]


def block_maxima(x, block: int = 64):
    return F.pad(x.abs(), (0, -x.shape[1] % block)).unflatten(1, (-1, block)).amax(2)


@pytest.mark.parametrize("width", [100, 255, 256, 4096])
@pytest.mark.parametrize("reference", [None, centre_blocks])
@pytest.mark.parametrize(("split", "holds"), [("k/block", True), ("k/32", False), ("k", False)])
def test_a_block_that_is_too_small_is_caught_at_any_size(split, holds, reference, width):
    function = sharded("x: b k -> y: b k", split=f"b {split}", reference=reference)(centre_blocks)
    report = check(function, torch.randn(3, width))
    assert report.ok == holds, report


def test_a_shard_that_cuts_a_block_is_tried(monkeypatch):
    spec(q.quantise, q.QUANTISE, split="b k")
    x = torch.randn(4, 256).bfloat16()
    assert "shards that cut a block" in check(q.quantise, x).basis
    monkeypatch.setattr(plan, "starts_at_blocks", lambda *args: True)
    assert "'split k' is wrong on a mesh of 3" in str(check(q.quantise, x))


def test_a_large_sample_is_cropped_to_whole_blocks():
    function = sharded("x: b k -> top: b k/block", split="b k")(block_maxima)
    report = check(function, torch.randn(128, 4096))
    assert report.ok, report
    assert "ran on a corner" in str(report)
    assert "was not tried" not in str(report)


@pytest.mark.parametrize("is_summed", [True, False])
def test_a_bias_that_every_rank_would_add_is_caught(is_summed):
    pattern = q.DEQUANTISED_MM if is_summed else q.DEQUANTISED_MM.replace("n | sum k ->", "n ->")
    spec(q.dequantised_mm, pattern, split="m k n")
    assert (
        check(q.dequantised_mm, *q.dequantised_mm_call(k=255), torch.randn(6) * 9).ok == is_summed
    )


@torch.library.custom_op("tests::scatter_by_all_to_all", mutates_args=())
def scatter_by_all_to_all(x: Tensor, w: Tensor, hcom: str, world_size: int) -> Tensor:
    ranks = communicator(hcom, world_size)
    counts = [len(x) // ranks.size] * ranks.size
    return ranks.all_to_all(x @ w, counts, counts).unflatten(0, (ranks.size, -1)).sum(0)


@pytest.mark.parametrize(
    ("op", "pattern", "holds"),
    [
        (q.gather_mm, q.GATHER_MM, True),
        (q.gather_mm, q.GATHER_MM.replace("all_gather m", "all_gather k"), False),
        (q.mm_scatter, q.MM_SCATTER, True),
        (scatter_by_all_to_all, q.MM_SCATTER, True),
        (q.mm_scatter, q.MM_SCATTER.replace("scatter m", "scatter n"), False),
        (q.mm_scatter, q.MM_SCATTER.replace("reduce_scatter m", "all_reduce"), False),
    ],
)
def test_a_kernels_own_collective_is_simulated(op, pattern, holds):
    spec(op, pattern, split="m k n")
    report = check(op, torch.randn(8, 12), torch.randn(12, 4), "tp", 2)
    assert report.ok == holds, report


def test_the_command_skips_an_op_that_takes_no_dtensors(capsys):
    assert main(["check", "npu_alltoallv_gmm", "npu_mm_all_reduce_base"]) == 0
    assert "npu::npu_alltoallv_gmm: skipped: it takes no DTensors" in capsys.readouterr().out


def test_explain_counts_the_kernels_own_bytes(capsys):
    call = ["npu_all_gather_base_mm", "input=8,256:bf16:S0", "x2=256,8:bf16:S1", "hcom=tp"]
    assert main(["explain", *call, "world_size=4", "--mesh", "4"]) == 0
    assert f"all-gather of input on mesh dim 0: {6 * 256 * 2:,} bytes" in capsys.readouterr().out
    assert main(["explain", *call, "world_size=2", "--mesh", "4"]) == 2
    assert "mesh dim has 4 ranks" in capsys.readouterr().err


def mx_quant(x):
    return npu.npu_dynamic_mx_quant(x, dst_type=torch.float8_e4m3fn)


def scale_blocks(x, scale):
    return x * scale.repeat_interleave(32, 1)[:, : x.shape[1]]


@pytest.mark.parametrize(
    ("function", "make", "pattern", "split"),
    [
        (block_maxima, lambda: [torch.randn(4, 100)], "x: b k -> y: b k/block", "b k"),
        (block_maxima, lambda: [torch.randn(4, 40)], "x: b k -> y: b k/block", "b k"),
        (centre_blocks, lambda: [torch.randn(4, 256)], "x: b k -> y: b k", "b k/block"),
        (
            scale_blocks,
            lambda: [torch.randn(5, 100), torch.rand(5, 4)],
            "x: b k, scale: b k/32 -> y: b k",
            "b k",
        ),
        (
            mx_quant,
            lambda: [torch.randn(4, 200).bfloat16()],
            "x: *b k -> y0: *b k, y1: *b k/64 ?",
            "b k",
        ),
    ],
)
def test_draft_finds_dims_in_blocks(function, make, pattern, split):
    drafted = draft(function, tuple(make()))
    (form,) = drafted.forms
    assert (form.pattern, sorted(form.split.split())) == (pattern, split.split())
    assert check(drafted.register(), *make()).ok
