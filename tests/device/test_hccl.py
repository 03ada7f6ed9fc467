"""The `hccl` backend, and torch's distributed training on it. These run on 4 ranks."""

import copy
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.tensor as dtensor
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import npu_sharding
from npu_sharding.testing import make_mesh  # noqa: F401


@pytest.fixture
def mesh(make_mesh):  # noqa: F811
    return make_mesh(device="npu")


@pytest.fixture
def rank(mesh):
    return mesh.get_local_rank()


def npu(values, dtype=torch.float32):
    return torch.tensor(values).to("npu", dtype)


def test_each_rank_has_its_own_device(mesh, rank):
    assert distribute_tensor(torch.ones(4), mesh, [Shard(0)]).device == torch.device("npu", rank)
    backend = mesh.get_group()._get_backend(torch.device("npu"))
    names = [None] * 4
    dist.all_gather_object(names, backend.get_hccl_comm_name(rank), mesh.get_group())
    assert names == [mesh.get_group().group_name] * 4


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (ReduceOp.SUM, 10),
        (ReduceOp.AVG, 2.5),
        (ReduceOp.PRODUCT, 24),
        (ReduceOp.MIN, 1),
        (ReduceOp.MAX, 4),
        (dist._make_nccl_premul_sum(0.5), 5),
    ],
)
def test_reductions(mesh, rank, op, expected):
    everywhere, at_root, piece = (npu([rank + 1] * 2, torch.bfloat16) for _ in range(3))
    dist.all_reduce(everywhere, op)
    dist.reduce(at_root, 2, op)
    whole = piece.repeat(4)
    dist.reduce_scatter_tensor(piece, whole, op)
    assert everywhere.tolist() == piece.tolist() == [expected] * 2
    assert at_root.tolist() == [expected if rank == 2 else rank + 1] * 2
    assert whole.tolist() == [rank + 1] * 8


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int16, torch.float64])
def test_moves_of_uneven_sizes(mesh, rank, dtype):
    def values(tensors):
        return [tensor.float().tolist() for tensor in tensors]

    gathered = [npu([0] * n, dtype) for n in range(4)]
    dist.all_gather(gathered, npu([rank] * rank, dtype))
    assert values(gathered) == [[], [1], [2, 2], [3, 3, 3]]
    received = [npu([0] * rank, dtype) for _ in range(4)]
    dist.all_to_all(received, [npu([rank] * peer, dtype) for peer in range(4)])
    assert values(received) == [[peer] * rank for peer in range(4)]
    rows = npu([0] * 4 * rank, dtype)
    dist.all_to_all_single(rows, npu([rank] * 6, dtype), [rank] * 4, [0, 1, 2, 3])
    assert values([rows]) == [sorted([*range(4)] * rank)]
    one = npu([rank], dtype)
    at_root = [npu([9], dtype) for _ in range(4)] if rank == 1 else None
    dist.gather(one, at_root, dst=1)
    dist.scatter(one, at_root and at_root[::-1], src=1)
    assert values([one]) == [[3 - rank]]
    dist.broadcast(one, src=0)
    assert values([one]) == [[3]]


@pytest.mark.parametrize(
    ("chip", "collective", "dtype", "is_taken"),
    [
        ("A2", "all_reduce", torch.float64, False),
        ("950", "all_reduce", torch.float64, True),
        ("A2", "all_reduce", torch.bool, True),
        ("A2", "all_reduce", torch.int16, True),
        ("950", "all_reduce", torch.float8_e5m2, False),
        ("A3", "reduce_scatter", torch.float64, False),
        ("950", "reduce_scatter", torch.bool, False),
        ("A2", "reduce_scatter", torch.uint8, False),
        ("A2", "reduce_scatter", torch.int8, True),
        ("A2", "broadcast", torch.float8_e8m0fnu, False),
        ("950", "broadcast", torch.float8_e8m0fnu, True),
    ],
)
def test_dtypes_that_hccl_refuses(mesh, chip, collective, dtype, is_taken):
    npu_sharding.stand_in(chip, device=True)
    x = npu([1], dtype)
    run = {
        "all_reduce": lambda: dist.all_reduce(x),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(x, npu([1] * 4, dtype)),
        "broadcast": lambda: dist.broadcast(x, 0),
    }[collective]
    if is_taken:
        run()
        assert x.float().item() == (1 if collective == "broadcast" or dtype == torch.bool else 4)
    else:
        with pytest.raises(RuntimeError, match=f"HCCL {collective}: Unsupported data type"):
            run()


def test_other_calls_that_hccl_refuses(mesh):
    with pytest.raises(RuntimeError, match=r"Cannot use ReduceOp\.BOR"):
        dist.all_reduce(npu([1], torch.int32), ReduceOp.BOR)
    with pytest.raises(RuntimeError, match="must be contiguous"):
        dist.all_reduce(npu([1, 2, 3])[::2])
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend="hccl"))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_work_of_an_asynchronous_call(mesh, mode):
    with mode():
        work = dist.all_reduce(npu([1]), async_op=True)
    assert work.wait(timedelta(seconds=30))
    assert work.is_completed()
    (total,) = work.get_future().value()
    assert (total.device.type, total.item()) == ("npu", 4)


def test_bytes_are_counted_by_collective(mesh, rank, counted):
    x, whole = npu([1] * 100), npu([1] * 400)
    dist.all_reduce(x)
    dist.all_gather_into_tensor(whole, x)
    dist.reduce_scatter_tensor(x, whole)
    dist.all_to_all_single(x, x.clone())
    sent, received = npu([rank]), npu([0])
    ring = (
        dist.P2POp(dist.isend, sent, (rank + 1) % 4),
        dist.P2POp(dist.irecv, received, (rank - 1) % 4),
    )
    for work in dist.batch_isend_irecv(list(ring)):
        work.wait()
    assert received.item() == (rank - 1) % 4
    expected = {"all_reduce": 600, "all_gather": 1200, "reduce_scatter": 1200, "all_to_all": 300}
    assert counted("collective_bytes") == expected | {"send": 4}


def test_random_dtensor_has_equal_replicas_and_different_shards(make_mesh):  # noqa: F811
    grid = make_mesh(2, 2, device="npu")
    x = dtensor.randn(2, 16, device_mesh=grid, placements=[Replicate(), Shard(0)]).to_local()
    every = x.new_empty(4, 16)
    dist.all_gather_into_tensor(every, x)
    assert torch.equal(every[:2], every[2:])
    assert not torch.equal(every[0], every[1])


def test_matmul_of_dtensors_in_inference_mode(mesh):
    x = torch.arange(16.0).view(4, 4)
    with torch.inference_mode():
        rows, whole = (distribute_tensor(x, mesh, [p]) for p in (Shard(0), Replicate()))
        assert torch.equal(torch.matmul(rows, whole).full_tensor().cpu(), x @ x)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, x):
        if x.is_cpu:
            return nn.functional.rms_norm(x, [8], self.weight, 1e-6)
        return torch.ops.npu.npu_rms_norm(x, self.weight)[0]


def new_model():
    return nn.Sequential(Norm(), nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))


BATCH = torch.linspace(-2, 2, 64).view(8, 8).sin()


def train(model, batch, optimizer=None, steps=2):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(steps):
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_same_weights(model, expected):
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        ours = ours.to("npu").full_tensor() if isinstance(ours, dtensor.DTensor) else ours
        torch.testing.assert_close(ours.cpu(), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("how", ["ddp", "ddp with unused", "fsdp", "fsdp offload", "fsdp factor"])
def test_data_parallel_training_equals_one_cpus(mesh, rank, how):
    expected = new_model()
    model = copy.deepcopy(expected).to("npu")
    if how.startswith("ddp"):
        model = DistributedDataParallel(model, [rank], find_unused_parameters="unused" in how)
    else:
        options = {"offload_policy": CPUOffloadPolicy()} if "offload" in how else {}
        for module in (model[1], model):
            fully_shard(module, mesh=mesh, **options)
    if "factor" in how:  # makes FSDP2 use PREMUL_SUM. AdamW ignores the scale of gradients
        model.set_gradient_divide_factor(2.0)
    train(model, BATCH.chunk(4)[rank].npu())
    train(expected, BATCH)
    assert_same_weights(model, expected)


def test_fsdp_and_tensor_parallelism_resume_from_a_checkpoint(make_mesh):  # noqa: F811
    grid = make_mesh(2, 2, names=("dp", "tp"), device="npu")
    expected, batch = new_model(), BATCH.chunk(2)[grid["dp"].get_local_rank()].npu()

    def parallel(model):
        parallelize_module(
            model.npu(), grid["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()}
        )
        fully_shard(model, mesh=grid["dp"])
        return model, torch.optim.AdamW(model.parameters(), 0.01, foreach=False)

    first, resumed = parallel(copy.deepcopy(expected)), parallel(new_model())
    train(first[0], batch, first[1])
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        dcp.save(dict(enumerate(get_state_dict(*first))), checkpoint_id=folders[0])
        state = dict(enumerate(get_state_dict(*resumed)))
        dcp.load(state, checkpoint_id=folders[0])
        dist.barrier()
    set_state_dict(*resumed, model_state_dict=state[0], optim_state_dict=state[1])
    train(resumed[0], batch, resumed[1])
    train(expected, BATCH, steps=4)
    assert_same_weights(resumed[0], expected)


@pytest.mark.parametrize("schedule", [ScheduleGPipe, Schedule1F1B])
def test_pipeline_gives_one_cpus_gradients(mesh, rank, schedule):
    expected = nn.Sequential(*(new_model() for _ in range(4)))
    module, device = copy.deepcopy(expected[rank]).npu(), torch.device("npu", rank)
    stage = PipelineStage(module, rank, 4, device, group=dist.new_group(backend="hccl"))
    inputs = [BATCH.npu()] if rank == 0 else []
    schedule(stage, 4, nn.functional.mse_loss).step(*inputs, target=BATCH.npu())
    nn.functional.mse_loss(expected(BATCH), BATCH).backward()
    for ours, theirs in zip(module.parameters(), expected[rank].parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)


def comm_name(group):
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def test_a_fused_matmul_finds_its_mesh_dim_by_hccls_name(make_mesh, monkeypatch):  # noqa: F811
    """A chip's name for a communicator is not the group's, as the stand-in's is."""
    import torch_npu

    own_name = dist.ProcessGroupHCCL.get_hccl_comm_name
    monkeypatch.setattr(
        dist.ProcessGroupHCCL, "get_hccl_comm_name", lambda *a, **k: f"hccl {own_name(*a, **k)}"
    )
    grid = make_mesh(2, 2, device="npu")
    x, weight = torch.randint(-1, 2, (4, 256)).half(), torch.randint(-1, 2, (256, 4)).half()
    y, _ = torch_npu.npu_all_gather_base_mm(
        distribute_tensor(x, grid, [Shard(0), Replicate()]),
        distribute_tensor(weight, grid, [Replicate(), Shard(1)]),
        comm_name(grid.get_group(0)),
        2,
    )
    assert y.placements == (Replicate(), Shard(1))
    assert torch.equal(y.full_tensor().cpu().float(), x.float() @ weight.float())


def test_experts_fused_with_their_all_to_all_run_as_950(mesh, rank):
    """Each rank has one expert, which multiplies by its rank, and sends a row to every other."""
    import torch_npu

    npu_sharding.stand_in("950", device=True)
    rows, weight = npu([[rank]] * 4, torch.bfloat16), npu([[[rank]]], torch.bfloat16)
    exchange = comm_name(mesh.get_group()), 4, [1] * 4, [1] * 4
    hidden, _, _ = torch_npu.npu_alltoallv_gmm(rows, weight, *exchange)
    back, _ = torch_npu.npu_gmm_alltoallv(hidden, weight, *exchange)
    assert back.flatten().tolist() == [rank * expert**2 for expert in range(4)]

    counts = npu([[1, 1], [1, 1]], torch.int32)
    regrouped, *_ = torch_npu.npu_moe_re_routing(back, counts)
    assert regrouped.flatten().tolist() == [rank * expert**2 for expert in (0, 2, 1, 3)]
