"""Each rank raises the same clear error, and before any collective."""

import math

import pytest
import torch
from support.calls import ids, leaf, npu, routing
from support.device_kernels import chip_kernels
from support.placing import P, R, S, place
from torch.distributed.tensor import Partial

from devtools.wire import Wire
from npu_sharding import ShardingError

x, table, rows = torch.ones(4, 6, 8), torch.ones(4, 1, 8), torch.ones(8, 4)
mask = torch.zeros(8, 8, dtype=torch.bool)
documents = dict.fromkeys(("actual_seq_qlen", "actual_seq_kvlen"), (4, 9, 14, 18, 22, 27, 36))
BAD = {
    r"npu_rms_norm: 'gamma' is \[7\].*Pass": lambda d: npu.npu_rms_norm(d(x), d(torch.ones(7))),
    "npu_rms_norm: 'gamma' is a plain tensor.*from_local": lambda d: npu.npu_rms_norm(
        d(x), torch.ones(8)
    ),
    "npu_add_rms_norm: 'x2'": lambda d: npu.npu_add_rms_norm(d(x), d(x[:1]), d(torch.ones(8))),
    "npu_rotary_mul: 'rotary_mode' is 'halve'. Choose": lambda d: npu.npu_rotary_mul(
        d(x), d(table), d(table), "halve"
    ),
    "npu_rotary_mul: 'r1' is": lambda d: npu.npu_rotary_mul(d(x), d(table[:2]), d(table[:2])),
    "permute: .*'padded_mode'=True. Pass False": lambda d: npu.npu_moe_token_permute(
        d(rows), d(ids(8)), None, True
    ),
    "permute: 'num_out_tokens' is -8": lambda d: npu.npu_moe_token_permute(d(rows), d(ids(8)), -8),
    "unpermute: .*'padded_mode'": lambda d: npu.npu_moe_token_unpermute(
        d(rows), d(routing(8)), padded_mode=True
    ),
    "unpermute: 'sorted_indices' has 8 slots": lambda d: npu.npu_moe_token_unpermute(
        d(rows), d(routing(8)), d(rows)
    ),
    r"swiglu: .*'\(2 h\)' is 7 here": lambda d: npu.npu_swiglu(d(x[..., :7])),
    "attention: 'input_layout' is 'BHS'": lambda d: npu.npu_fusion_attention(
        d(x), d(x), d(x), 2, "BHS"
    ),
    "attention: 'head_num' is 3": lambda d: npu.npu_fusion_attention(d(x), d(x), d(x), 3, "BSH"),
    r"attention: 'atten_mask' is \[8, 8\]. sparse_mode 3": lambda d: npu.npu_fusion_attention(
        *[d(torch.ones(3, 8, 4, 16))] * 3, 4, "BSND", atten_mask=d(mask), sparse_mode=3
    ),
    r"attention: 'atten_mask' is \[8, 8\]. Pass one of \[9, 9": lambda d: npu.npu_fusion_attention(
        *[d(torch.ones(36, 2, 4))] * 3, 2, "TND", atten_mask=d(mask), **documents
    ),
    "grouped_matmul: 'group_type' is None": lambda d: npu.npu_grouped_matmul(
        [d(rows)], [d(rows.T)], split_item=2
    ),
    "loss: 'reduction' is 'avg'": lambda d: npu.npu_cross_entropy_loss(
        d(rows), d(ids(8).long()), reduction="avg"
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_call(mesh, message):
    def needing_a_collective(tensor):
        return place(mesh, tensor, P if tensor.is_floating_point() else S(0))

    with Wire() as wire, pytest.raises(ShardingError, match=message):
        BAD[message](needing_a_collective)
    assert wire.sent == []


def test_a_chips_limit_on_one_ranks_shard_is_raised_by_all_before_they_send(mesh):
    """The manual takes 200,000 rows. Three ranks get one more than that, and the last two fewer."""

    def loss(rows):
        logits = place(mesh, torch.ones(rows, 2), S(0))
        target = place(mesh, torch.zeros(rows, dtype=torch.int64), S(0))
        return lambda: npu.npu_cross_entropy_loss(logits, target)[0]

    within, beyond = loss(800_000), loss(800_001)
    beyond()  # the plan that this leaves in the cache must not pass under the chip
    with chip_kernels("A2"):
        assert within().to_local().item() == pytest.approx(math.log(2), rel=1e-3)
        with Wire() as wire, pytest.raises(ShardingError, match=r"a rank's shard.*200000 rows"):
            beyond()
    assert wire.sent == []


def test_a_chips_limit_on_the_whole_call_is_raised_before_any_collective(mesh):
    args = [place(mesh, t, P) for t in (x, table, table)]
    with chip_kernels("A2"), Wire() as wire, pytest.raises(ShardingError, match="takes the modes"):
        npu.npu_rotary_mul(*args, "quarter")
    assert wire.sent == []


def test_two_meshes(make_mesh):
    grid = make_mesh(2, 2, names=("outer", "inner"))
    with pytest.raises(ShardingError, match=r"'gamma' is on .*one mesh"):
        npu.npu_rms_norm(place(grid["outer"], x, S(0)), place(grid["inner"], torch.ones(8)))


def test_partial_of_two_kinds(make_mesh):
    grid = make_mesh(2, 2)
    with pytest.raises(ShardingError, match="'input' is partial by max and sum"):
        npu.npu_rms_norm(place(grid, x, P, Partial("max")), place(grid, torch.ones(8), R, R))


def test_rotate_matrix_refuses_a_gradient(mesh):
    args = [place(mesh, t) for t in (leaf(4, 6, 8), table, table)]
    with pytest.raises((ShardingError, NotImplementedError), match="'rotate' has no gradient"):
        npu.npu_rotary_mul(*args, rotate=place(mesh, torch.eye(8))).sum().backward()
