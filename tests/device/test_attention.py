"""Fused attention's dropout on the device, by itself and as scaled_dot_product_attention."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import npu_sharding

V1, V3 = "npu::npu_fusion_attention", "npu::npu_fusion_attention_v3"
on_both_chips = pytest.mark.parametrize("chip", ["A2", "950"])


def identity():
    """As the values, this makes the output the weights."""
    return torch.eye(8, device="npu").view(1, 1, 8, 8)


def attend(v, dropout_p=0.25):
    zeros = torch.zeros_like(v)
    return F.scaled_dot_product_attention(zeros, zeros, v, dropout_p=dropout_p)


@pytest.mark.parametrize(("chip", "op"), [("A2", V3), ("950", V1)])
def test_sdpa_with_dropout_becomes_fused_attention(chip, op, counted):
    npu_sharding.stand_in(chip, device=True)
    leaves = q, k, v = [torch.randn(1, 1, 8, 8, requires_grad=True) for _ in range(3)]
    torch.manual_seed(0)
    kept = attend(identity()).cpu() != 0
    torch.manual_seed(0)
    y = F.scaled_dot_product_attention(q.npu(), k.npu(), v.npu(), dropout_p=0.25, is_causal=True)
    assert counted("ops") == {op: 2}

    logits = (q @ k.mT / 8**0.5).masked_fill(torch.ones(8, 8).triu(1).bool(), -torch.inf)
    expected = (logits.softmax(3) * kept / 0.75) @ v
    assert 0 < kept.sum() < 64
    assert_close(y.cpu(), expected)
    assert_close(*(torch.autograd.grad(t.square().sum(), leaves) for t in (y, expected)))


@on_both_chips
def test_the_mask_comes_from_the_devices_generator(chip):
    def two_masks(seed):
        torch.npu.manual_seed(seed)
        return [attend(identity()).tolist() for _ in range(2)]

    npu_sharding.stand_in(chip, device=True)
    cpu_state = torch.get_rng_state()
    first, second = two_masks(1)
    assert first != second
    assert two_masks(1) == [first, second] != two_masks(2)
    assert torch.equal(torch.get_rng_state(), cpu_state)

    state = torch.npu.get_rng_state()
    attend(identity(), dropout_p=0)
    assert torch.equal(torch.npu.get_rng_state(), state)


@on_both_chips
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_repeats_the_mask(chip, use_reentrant):
    npu_sharding.stand_in(chip, device=True)
    v = identity().requires_grad_()
    weights = checkpoint(attend, v, use_reentrant=use_reentrant)
    weights.backward(identity())
    assert_close(v.grad.cpu(), weights.mT.cpu())


def test_a_compiled_sdpa_has_one_mask_for_both_passes():
    """On 950 the fused op would lose its seed."""
    npu_sharding.stand_in("950", device=True)
    v = identity().requires_grad_()
    weights = torch.compile(attend, backend="aot_eager")(v)
    weights.backward(identity())
    assert_close(v.grad.cpu(), weights.mT.cpu())


def test_sdpa_with_dropout_on_dtensors_is_unfused_or_says_why_not(counted):
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        v = DTensor.from_local(identity(), dist.init_device_mesh("npu", (1,)), [Replicate()])
        weights = attend(v).to_local().cpu()
        with pytest.raises(npu_sharding.ShardingError, match="a mask of its own"):
            F.scaled_dot_product_attention(v, v, v, dropout_p=0.25, is_causal=True)
    finally:
        dist.destroy_process_group()
    assert weights.unique().tolist() == pytest.approx([0, 1 / 8 / 0.75])
    assert not counted("ops")
