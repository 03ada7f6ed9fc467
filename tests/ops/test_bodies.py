"""What the built-in bodies cost a rank. These are counts of bytes, and nothing is timed."""

import sys

import pytest
import torch
from support.calls import npu
from support.placing import S

import npu_sharding
from devtools.body_cases import CASES, measure
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding._adapter import hooks, registry
from npu_sharding._tools.body_work import WorkMeter

#: For the kernel to give the whole call's bits, the quantiser's body reads its shard for the
#: maximum, and copies it. With the kernel that makes 2 + 4 + 3 bytes for each value, against 3.
OVER_THE_TARGET = {
    "dynamic_quant, by token": 3.1,
    "the same, smoothed first": 8.5,
    "dynamic_quant, by channel": 3.1,
    "dynamic_quant, by tensor": 3.1,
}


@pytest.mark.skipif(not hasattr(npu, "npu_sparse_flash_attention"), reason="an older torch_npu")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_body_stays_near_the_fused_kernels(case):
    moved, peak = measure(case)
    assert 0.7 < moved <= OVER_THE_TARGET.get(case.name, case.bytes_target)
    assert peak <= (case.peak_target or 4.5)


@pytest.mark.skipif("torch_npu" in sys.modules, reason="DTensor then sees only the inner unpermute")
def test_every_built_in_body_is_measured(monkeypatch):
    plans = []

    def record(prepared, arguments, proceed):
        plans.append(prepared.plan)
        return proceed()

    monkeypatch.setattr(hooks, "call_hooks", [record])
    for case in CASES:
        measure(case)
    with_body = {
        op.name()
        for op, entry in registry.entries.items()
        if op.namespace == "npu" and any(case.form.body for case in entry.spec.resolved)
    }
    assert {plan.call.signature.name for plan in plans if plan.runs_body} == with_body


def test_meter_counts_each_pass_over_a_tensor_and_what_is_alive_at_once():
    x = torch.ones(100, 10)
    with WorkMeter() as meter:
        (x * x).sum(1)  # reads 2 x 4,000 and writes 4,000; then reads that and writes 400
        x.t().contiguous().add_(1)  # reads and writes 4,000, twice
        x.index_select(0, torch.zeros(2, dtype=torch.int64))  # 16, then 16 + 80 + 80
    assert (meter.bytes, meter.peak) == (16_400 + 16_000 + 192, 4_400)


def test_explain_shows_a_bodys_own_work():
    with fake_mesh(4) as mesh:
        x = placed(mesh, torch.ones(64, 256, dtype=torch.bfloat16), [S(1)])
        gamma = placed(mesh, torch.ones(256, dtype=torch.bfloat16), [S(0)])
        explanation = npu_sharding.explain(npu.npu_rms_norm, x, gamma)
        by_rows = npu_sharding.explain(
            npu.npu_rms_norm, placed(mesh, x.to_local(), [S(0)]), placed(mesh, gamma.to_local())
        )
    shard = 64 * 256 * 2
    assert explanation.kernel_work == 2 * shard + 256 * 2 + 64 * 4
    # The kernel reads and writes the shard, and so does the rescaling. The rest is for each row.
    assert 4 * shard < explanation.body_work < 4.2 * shard
    assert "bytes, 2.0 times what one kernel would" in str(explanation)
    assert (by_rows.body_work, by_rows.kernel_work) == (None, None)


@pytest.mark.skipif(not hasattr(npu, "npu_dynamic_quant"), reason="an older torch_npu")
@pytest.mark.parametrize(
    ("dtype", "width", "placement"),
    [(torch.bfloat16, 1024, S(1)), (torch.float16, 64, S(1)), (torch.float16, 1024, S(0))],
)
def test_quantiser_moves_rows_where_its_body_would_append_a_whole_one(dtype, width, placement):
    with fake_mesh(4) as mesh:
        x = placed(mesh, torch.ones(8, width, dtype=dtype), [S(1)])
        smooth_scales = placed(mesh, torch.ones(4 * width, dtype=dtype))
        y, _ = npu.npu_dynamic_quant(x, smooth_scales=smooth_scales)
    assert y.placements == (placement,)
