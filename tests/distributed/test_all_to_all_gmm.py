"""`npu_alltoallv_gmm` and `npu_gmm_alltoallv`, against an MoE layer that one process computes."""

import pytest
import torch
import torch.distributed as dist
from support.calls import npu
from support.placing import S, place
from torch.testing import assert_close

from npu_sharding import ShardingError

# No chip takes fp32, and only Ascend 950 takes 4 ranks.
pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("without_a_chips_limits")]

RANKS, EXPERTS, HIDDEN, INNER = 4, 2, 6, 10
#: For each rank, how many rows it has for each expert of all ranks.
ROUTINGS = {
    "ragged": [
        [2, 0, 1, 3, 0, 0, 1, 2],
        [1, 1, 0, 2, 4, 1, 0, 1],
        [0, 3, 2, 1, 1, 2, 2, 0],
        [3, 1, 1, 0, 2, 1, 1, 5],
    ],
    "one rank sends nothing, and one gets nothing": [
        [2, 1, 0, 0, 1, 0, 1, 2],
        [1, 1, 0, 0, 3, 0, 0, 1],
        [0, 0, 0, 0, 0, 0, 0, 0],
        [3, 1, 0, 0, 2, 0, 1, 2],
    ],
}


def weight_gradient(x, grad, counts):
    ends = torch.tensor(counts).view(RANKS, EXPERTS).sum(0).cumsum(0)
    return npu.npu_grouped_matmul([x.T], [grad], group_list=ends, split_item=3, group_type=2)[0]


class SendAndMultiply(torch.autograd.Function):
    """As trainers write it. `group` is the communicator's name and size."""

    @staticmethod
    def forward(ctx, x, weight, group, send, receive):
        y, _, rows = npu.npu_alltoallv_gmm(x, weight, *group, send, receive, permute_out_flag=True)
        ctx.save_for_backward(rows, weight)
        ctx.exchange = group, send, receive
        return y

    @staticmethod
    def backward(ctx, grad):
        (rows, weight), (group, send, receive) = ctx.saved_tensors, ctx.exchange
        dx, _ = npu.npu_gmm_alltoallv(grad, weight, *group, receive, send, trans_gmm_weight=True)
        return dx, weight_gradient(rows, grad, receive), None, None, None


class MultiplyAndSend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, group, send, receive):
        ctx.save_for_backward(x, weight)
        ctx.exchange = group, send, receive
        return npu.npu_gmm_alltoallv(x, weight, *group, send, receive)[0]

    @staticmethod
    def backward(ctx, grad):
        (x, weight), (group, send, receive) = ctx.saved_tensors, ctx.exchange
        dx, _, grad_rows = npu.npu_alltoallv_gmm(
            grad, weight, *group, receive, send, trans_gmm_weight=True, permute_out_flag=True
        )
        return dx, weight_gradient(x, grad_rows, send), None, None, None


@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_layer_and_the_trainers_derivative(mesh, routing):
    rank, counts = mesh.get_local_rank(), torch.tensor(ROUTINGS[routing])
    expert_of_row = torch.arange(RANKS * EXPERTS).repeat(RANKS).repeat_interleave(counts.flatten())
    x = torch.randn(len(expert_of_row), HIDDEN, requires_grad=True)
    up = torch.randn(RANKS * EXPERTS, HIDDEN, INNER, requires_grad=True)
    down = torch.randn(RANKS * EXPERTS, INNER, HIDDEN, requires_grad=True)
    y = ((x[:, None] @ up[expert_of_row]).tanh() @ down[expert_of_row])[:, 0]
    grad = torch.randn_like(y)
    y.backward(grad)

    def own_rows(tensor):
        return tensor.detach().split(counts.sum(1).tolist())[rank]

    def own_experts(tensor):
        return tensor.detach().chunk(RANKS)[rank]

    group = mesh.get_group().group_name, RANKS
    send, receive = counts[rank].tolist(), own_experts(counts.T).T.flatten().tolist()
    leaves = [t.requires_grad_() for t in (own_rows(x), own_experts(up), own_experts(down))]
    hidden = SendAndMultiply.apply(leaves[0], leaves[1], group, send, receive).tanh()
    own_y = MultiplyAndSend.apply(hidden, leaves[2], group, receive, send)
    own_y.backward(own_rows(grad))
    assert_close(own_y, own_rows(y))
    expected = [own_rows(x.grad), own_experts(up.grad), own_experts(down.grad)]
    assert_close([leaf.grad for leaf in leaves], expected)


@pytest.mark.parametrize("mesh", [(2, 2)], indirect=True)
def test_the_regrouped_rows_and_the_shared_product_within_a_subgroup(mesh):
    """Each row holds 10 times its sender's rank, and its index there."""
    group, rank = mesh.get_group(0), dist.get_rank()
    x, weight = (10.0 * rank + torch.arange(4))[:, None], torch.ones(2, 1, 1)
    mm_x, mm_weight = torch.randn(2, 3), torch.randn(5, 3)
    exchange = group.group_name, 2, [1] * 4, [1] * 4

    y, mm_y, rows = npu.npu_alltoallv_gmm(x, weight, *exchange)
    assert (mm_y, rows) == (None, None)
    expected = [[0, 20, 1, 21], [10, 30, 11, 31], [2, 22, 3, 23], [12, 32, 13, 33]][rank]
    assert y.flatten().tolist() == expected
    _, mm_y, _ = npu.npu_alltoallv_gmm(x, weight, *exchange, mm_x=mm_x, mm_weight=mm_weight.T)
    assert_close(mm_y, mm_x @ mm_weight.T)
    back, mm_y = npu.npu_gmm_alltoallv(
        y, weight, *exchange, mm_x=mm_x, mm_weight=mm_weight, trans_mm_weight=True
    )
    assert_close((back, mm_y), (x, mm_x @ mm_weight.T))


both_ops = pytest.mark.parametrize("op", ["npu_alltoallv_gmm", "npu_gmm_alltoallv"])


def good_call(mesh):
    return {
        "gmm_x": torch.ones(8, 3),
        "gmm_weight": torch.ones(2, 3, 5),
        "hcom": mesh.get_group().group_name,
        "ep_world_size": 4,
        "send_counts": [1] * 8,
        "recv_counts": [1] * 8,
    }


@both_ops
def test_a_rank_finds_its_own_mistakes_before_it_sends(mesh, op):
    """Only the first rank calls, so a collective would wait for the others and time out."""
    mistakes = {
        "Cast it to fp32": {"gmm_x": torch.ones(8, 3).long()},
        "'gmm_weight' is torch.float64": {"gmm_weight": torch.ones(2, 3, 5).double()},
        "with trans_gmm_weight=True": {"gmm_weight": torch.ones(2, 5, 3)},
        "a weight of 3 dims": {"gmm_weight": torch.ones(3, 5)},
        "each of the 2 experts": {"recv_counts": [2] * 4},
        "a count of 0 or more": {"send_counts": [1] * 6 + [3, -1]},
        "adds up to 8, and 'gmm_x' has 9 rows": {"gmm_x": torch.ones(9, 3)},
        "rows to itself": {"recv_counts": [2, 0] * 4},
        "Pass only the two lists": {"send_counts_tensor": torch.ones(8).long()},
        "both or neither": {"mm_x": torch.ones(2, 3)},
        "with trans_mm_weight=True": {"mm_x": torch.ones(2, 3), "mm_weight": torch.ones(5, 3)},
        "no such name": {"hcom": "no such name"},
        "is for 8 ranks": {"ep_world_size": 8, "gmm_weight": torch.ones(1, 3, 5)},
    }
    if mesh.get_local_rank() == 0:
        for message, mistake in mistakes.items():
            with pytest.raises(ValueError, match=message):
                getattr(npu, op)(**good_call(mesh) | mistake)
    assert getattr(npu, op)(**good_call(mesh))[0].tolist() == [[3] * 5] * 8


@both_ops
def test_dtensors_are_refused_on_every_rank(mesh, op):
    call = good_call(mesh)
    weight = place(mesh, torch.ones(8, 3, 5), S(0))
    for x in call["gmm_x"], place(mesh, torch.ones(32, 3), S(0)):
        with pytest.raises(ShardingError, match=r"Pass local tensors.* or use npu_sharding.moe"):
            getattr(npu, op)(**call | {"gmm_x": x, "gmm_weight": weight})
