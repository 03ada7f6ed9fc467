"""`npu_confusion_transpose` against torch's own permute and reshape."""

import itertools

import pytest
import torch
from support.calls import npu
from support.device_kernels import chip_kernels, stand_in_kernels
from support.placing import P, R, S, strided
from torch.distributed.tensor import DTensor, distribute_tensor

from devtools.fake_mesh import fake_mesh, placed
from devtools.wire import Wire
from npu_sharding import ShardingError

#: The input's shape, then `perm`, `shape` and `transpose_first`.
CALLS = [
    ((2, 3, 4, 6), (0, 2, 1, 3), (2, 4, 18), True),
    ((2, 3, 4, 6), (0, 2, 1), (2, 12, 6), False),
    ((4, 2, 6), (1, 2, 0), (4, 12), True),
    ((8, 6), (2, 0, 1), (2, 4, 6), False),
    ((4, 6, 5), (2, 0, 1), (6, 4, 5), False),
    ((1, 4, 1, 3), (3, 1, 0, 2), (1, 6, 1, 2), True),
    ((3, 4), (0, 1), (3, 4), True),
    ((0, 4), (2, 0, 1), (0, 2, 2), False),
    ((), (), (1,), True),
]


def by_torch(x, perm, shape, transpose_first):
    return x.permute(perm).reshape(shape) if transpose_first else x.reshape(shape).permute(perm)


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_values_and_gradients_are_torchs(call):
    x, arguments = torch.randn(call[0], requires_grad=True), call[1:]
    y, expected = npu.npu_confusion_transpose(x, *arguments), by_torch(x, *arguments)
    assert torch.equal(y, expected)
    assert y.is_contiguous()
    assert y.untyped_storage() is not x.untyped_storage()
    grad = torch.randn_like(y)
    assert torch.equal(*(torch.autograd.grad(result, x, grad)[0] for result in (y, expected)))


def chunk(tensor, dim, rank):
    chunks = tensor.chunk(2, dim)
    return chunks[rank] if rank < len(chunks) else tensor.narrow(dim, 0, 0)


@pytest.mark.parametrize("call", CALLS[:7], ids=str)
def test_a_shard_stays_in_place_if_it_is_a_shard_of_the_result(call):
    """The input's elements are numbered, which shows whether a rank holds a shard of the result."""
    x, arguments = torch.arange(torch.Size(call[0]).numel()).view(call[0]), call[1:]
    expected = by_torch(x, *arguments)
    for rank in range(2):
        with fake_mesh(2, rank=rank) as mesh:
            for dim, result_dim in itertools.product(range(x.ndim), range(expected.ndim)):
                local, wanted = chunk(x, dim, rank), chunk(expected, result_dim, rank)
                has_the_elements = torch.equal(
                    local.flatten().sort()[0], wanted.flatten().sort()[0]
                )
                if x.shape[dim] == 1 or not has_the_elements:
                    continue
                sharded = DTensor.from_local(
                    local, mesh, [S(dim)], shape=x.shape, stride=x.stride()
                )
                with Wire() as wire:
                    y = npu.npu_confusion_transpose(sharded, *arguments)
                assert (wire.sent, y.placements) == ([], (S(result_dim),))
                assert torch.equal(y.to_local(), wanted)


@pytest.mark.parametrize(
    ("placement", "expected"), [(S(0), S(0)), (S(1), S(2)), (S(2), S(1)), (P, P), (R, R)], ids=str
)
def test_heads_come_apart_and_their_gradient_returns_without_traffic(placement, expected):
    with fake_mesh(2) as mesh:
        x = placed(mesh, torch.randn(2, 3, 8), [placement]).requires_grad_()
        batch, sequence, hidden = x.shape
        with Wire() as wire:
            y = npu.npu_confusion_transpose(
                x, (0, 2, 1, 3), (batch, sequence, hidden // 4, 4), False
            )
            (grad,) = torch.autograd.grad(y, x, y.detach())
    assert (wire.sent, y.placements, grad.placements) == ([], (expected,), (placement,))
    assert torch.equal(grad.to_local(), x.to_local())


def test_a_strided_shard_is_taken_but_never_made():
    with fake_mesh(2) as mesh:
        with Wire() as wire:
            y = npu.npu_confusion_transpose(
                placed(mesh, torch.ones(3, 8), [strided(1)]), (1, 0, 2), (3, 2, 8), False
            )
        assert (wire.sent, y.placements) == ([], (S(2),))
        with Wire() as wire:
            x = npu.npu_confusion_transpose(y, (1, 0, 2), (3, 16), True)
        assert wire.sent
        assert type(x.placements[0]) in (type(R), S)


def test_a_rank_with_an_empty_shard_needs_nothing_from_the_others():
    with fake_mesh(4, rank=3) as mesh:
        x = distribute_tensor(torch.ones(3, 8), mesh, [S(0)], src_data_rank=None)
        with Wire() as wire:
            y = npu.npu_confusion_transpose(x, (1, 0, 2), (3, 2, 4), False)
    assert (wire.sent, y.shape, y.to_local().shape) == ([], (2, 3, 4), (2, 0, 4))


@pytest.mark.parametrize("op", ["npu_confusion_transpose", "npu_confusion_transpose_backward"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((0, 0), (24,), True), "Name each of them once"),
        (((0, -1), (24,), True), "counting from 0"),
        (((1, 0), (2, 2, 6), False), "'shape' has 3 dims"),
        (((1, 0), (-1, 2), True), "no -1"),
        (((1, 0), (2, 6), False), "they are the global ones"),
    ],
)
def test_a_bad_call_raises_before_any_collective(op, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(npu, op)(torch.ones(4, 6), *arguments)
    with fake_mesh(2) as mesh, Wire() as wire, pytest.raises(ShardingError, match=message):
        getattr(npu, op)(placed(mesh, torch.ones(2, 6), [S(0)]), *arguments)
    assert wire.sent == []


def test_the_chips_dtypes():
    def call(dtype):
        return npu.npu_confusion_transpose(torch.ones(2, 3, dtype=dtype), (1, 0), (6,), True)

    with chip_kernels("950"):
        assert call(torch.bfloat16).tolist() == call(torch.int16).tolist() == [1] * 6
        with pytest.raises(RuntimeError, match=r"refuses .* fp16, bf16, fp32 or integers"):
            call(torch.bool)
    with stand_in_kernels("A2"), pytest.warns(UserWarning, match="no bf16"):
        call(torch.bfloat16)
