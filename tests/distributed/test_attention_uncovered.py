"""Attention calls that no spec covers: on real ranks they are right, or raise on every rank."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import generated, wheels
from support.calls import leaf, npu
from support.generated import Given
from support.placing import S, place

from npu_sharding import ShardingError

pytestmark = pytest.mark.skipif(bool(wheels.WHEEL), reason="they go to torch_npu's rule")


@pytest.mark.parametrize("is_balanced", [False, True])
@pytest.mark.parametrize("mode", [5, 6])
def test_a_prefix_over_a_sharded_sequence(mesh, mode, is_balanced):
    if is_balanced and not generated.HAS_BALANCER:
        pytest.skip("torch has no such balancer yet")
    seen = torch.ones(2, 1, 8, 8, dtype=torch.bool).tril()
    seen[0, ..., :5] = seen[1, ..., :2] = True
    causal = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    template = torch.cat((causal, (torch.arange(2048) >= 1024).expand(1024, -1)))

    def call(q, k, v, mask):
        mask = mask if mode == 5 else template.to(q.device)
        options = {"atten_mask": mask, "sparse_mode": mode, "prefix": [5, 2]}
        return npu.npu_fusion_attention(q, k, v, 1, "BNSD", **options)[:1]

    def expected(q, k, v, mask):
        return (F.scaled_dot_product_attention(q, k, v, ~mask, scale=1),)

    inputs = [Given(leaf(2, 1, 8, 4), [S(2)], (2,)) for _ in range(3)]
    inputs.append(Given(~seen, [S(2)], (2, 3)))
    rng, balanced = random.Random(0), (is_balanced, is_balanced)
    assert generated.outcome(rng, mesh, call, expected, inputs, [(2,)], balanced) == "right"


def test_dropout_raises_on_every_rank(mesh):
    """The last rank's shard is empty."""
    q = place(mesh, leaf(3, 2, 4), S(0))
    with pytest.raises(ShardingError, match="each rank would draw a mask of its own"):
        npu.npu_fusion_attention(q, q, q, 1, "BSH", keep_prob=0.9)
