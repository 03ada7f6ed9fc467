"""What each built-in body costs its rank. With a GPU, also the time of the norm and of the loss.

    python -m benchmarks.bodies

The ranks are those of a fake process group, so no time goes to collectives.
"""

import statistics
import warnings

import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import loss_parallel

from benchmarks.tables import table, verdict
from devtools.body_cases import CASES, RANKS, measure
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding._adapter import internals

npu, aten = torch.ops.npu, torch.ops.aten
_library = torch.library.Library("npu", "IMPL")


def counted_rows():
    for case in CASES:
        moved, peak = measure(case)
        verdicts = verdict(moved, case.bytes_target), verdict(peak, case.peak_target)
        yield case.name, moved, verdicts[0], peak, verdicts[1]


def use_torchs_fused_norm():
    """On a GPU the norm's kernels are our references. torch's fused ones stand for a chip's."""

    def forward(input, gamma, epsilon=1e-6):
        return aten._fused_rms_norm(input, gamma.shape, gamma, epsilon)

    def backward(dy, input, gamma, rstd):
        dx, dgamma = aten._fused_rms_norm_backward(dy, input, gamma.shape, rstd, gamma, [True] * 2)
        return dx, dgamma.float()

    warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced
    for name, kernel in (("npu_rms_norm", forward), ("npu_rms_norm_backward", backward)):
        internals.python_kernels.discard(f"npu/{name}/CUDA")
        _library.impl(name, kernel, "CUDA")


def cost_on_gpu(round_trip, repeats=10):
    """Return the milliseconds and the peak GiB, beyond the inputs."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    start.record()
    for _ in range(repeats):
        round_trip()
    end.record()
    torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() - before
    return start.elapsed_time(end) / repeats, peak / 2**30


def beside_the_peer(name, peer, ours, turns=9):
    pairs = [(cost_on_gpu(peer), cost_on_gpu(ours)) for _ in range(turns + 1)][1:]
    (peer_ms, peer_gib), (our_ms, our_gib) = (
        [statistics.median(figures) for figures in zip(*costs, strict=True)]
        for costs in zip(*pairs, strict=True)
    )
    return name, peer_ms, our_ms / peer_ms, peer_gib, our_gib / peer_gib


def leaf(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def norm_row(mesh, rows=65536, width=8192):
    x, gamma = leaf(rows, width // RANKS), leaf(width // RANKS)
    sharded = placed(mesh, x, [Shard(1)]), placed(mesh, gamma, [Shard(0)])

    def round_trip(x, gamma):
        torch.autograd.grad(npu.npu_rms_norm(x, gamma)[0], (x, gamma), x.detach())

    name = "norm, hidden dim sharded; the peer is the fused kernel on the shard"
    return beside_the_peer(name, lambda: round_trip(x, gamma), lambda: round_trip(*sharded))


def loss_row(mesh, rows=8192, vocabulary=128256):
    logits = placed(mesh, leaf(rows, vocabulary // RANKS), [Shard(1)])
    target = placed(mesh, torch.randint(vocabulary, (rows,), device="cuda"))

    def peer():
        with loss_parallel():
            torch.autograd.grad(F.cross_entropy(logits, target), logits)

    def ours():
        torch.autograd.grad(npu.npu_cross_entropy_loss(logits, target)[0], logits)

    return beside_the_peer("loss, vocabulary sharded; the peer is loss_parallel", peer, ours)


def main():
    table(
        "A body, forward and backward in bf16, over the fused kernels on as many elements",
        ["body", "bytes read and written", "target", "peak memory", "target"],
        counted_rows(),
    )
    if not torch.cuda.is_available():
        return
    use_torchs_fused_norm()
    with fake_mesh(RANKS, device="cuda") as mesh:
        table(
            f"Forward and backward in bf16 on {torch.cuda.get_device_name()}",
            ["body", "the peer, ms", "ours over that", "the peer, GiB", "ours over that"],
            [norm_row(mesh), loss_row(mesh)],
        )


if __name__ == "__main__":
    main()
