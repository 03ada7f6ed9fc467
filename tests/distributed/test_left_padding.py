"""Under left padding, a chip gives some rows the mean of all values. Shards must give the same."""

import random

import pytest
import torch
from support import generated
from support.calls import leaf, npu
from support.device_kernels import chip_kernels
from support.generated import Given
from torch.distributed.tensor import Shard


@pytest.mark.cpu_only
@pytest.mark.parametrize("is_balanced", [False, True])
@pytest.mark.parametrize("heads", [1, 4], ids=["gathered keys", "split heads"])
@pytest.mark.parametrize("inner_precise", [0, 2])
def test_padded_rows_get_what_the_whole_call_gives(mesh, inner_precise, heads, is_balanced):
    """The padding of the first sequence covers all keys of more than one rank."""
    if is_balanced and not generated.HAS_BALANCER:
        pytest.skip("torch has no such balancer yet")
    mask = torch.ones(2, 1, 8, 8, dtype=torch.bool).triu(1)
    mask[0, ..., :5] = mask[1, ..., :1] = True

    def call(q, k, v, mask):
        options = {"atten_mask": mask, "next_tockens": 0, "inner_precise": inner_precise}
        return npu.npu_fusion_attention(q, k, v, heads, "BNSD", **options)[:1]

    def expected(q, k, v, mask):
        weights = (q @ k.mT).masked_fill(mask, torch.finfo(q.dtype).min).softmax(3)
        return ((weights.masked_fill(mask, 0) if inner_precise == 2 else weights) @ v,)

    inputs = [Given(leaf(2, heads, 8, 4), [Shard(2)], (2,)) for _ in range(3)]
    inputs.append(Given(mask, [Shard(2)], (2, 3)))
    rng, balanced = random.Random(0), (is_balanced, is_balanced)
    with chip_kernels("A2"):
        result = generated.outcome(rng, mesh, call, expected, inputs, [(2,)], balanced)
    assert result == "right"
