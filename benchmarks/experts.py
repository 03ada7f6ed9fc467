"""`moe.dispatch` and `combine` beside the usual dispatch, which sends one row for each expert.

    python -m benchmarks.experts

Forward and backward on 4 gloo ranks in fp32, with experts that return their rows. It prints time
and peak memory, and draws docs/experts.svg. It needs matplotlib, Linux with glibc, and 5 GB.
"""

import ctypes
import json
import math
import os
import re
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from devtools.processes import torchrun
from devtools.wire import Wire
from npu_sharding import moe
from npu_sharding._adapter.collectives import all_to_all

npu = torch.ops.npu
EXPERTS, TOP_K, HIDDEN = 64, 8, 1024
TURNS = {512: 41, 5120: 5}  # for each number of tokens on a rank
TARGETS = {"time": 0.85, "peak memory": 1.0}
TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # of glibc's mallopt


class Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, receive, send, mesh):
        ctx.way_back = send, receive, mesh
        return all_to_all(rows, receive, send, mesh)

    @staticmethod
    def backward(ctx, grad):
        return all_to_all(grad, *ctx.way_back), None, None, None


def usual(tokens, ids, probs, mesh):
    """Sort by expert, send, sort by local expert; then undo the three."""
    ranks = mesh.size()
    counts = torch.bincount(ids.flatten(), minlength=EXPERTS).view(ranks, -1)
    heard = all_to_all(counts, [1] * ranks, [1] * ranks, mesh)
    send, receive = torch.stack((counts, heard)).sum(2).tolist()
    local_ids = torch.arange(EXPERTS // ranks).repeat(ranks).repeat_interleave(heard.flatten())
    rows, by_expert = npu.npu_moe_token_permute(tokens, ids.int())
    rows = Send.apply(rows, receive, send, mesh)
    rows, by_local_expert = npu.npu_moe_token_permute(rows, local_ids.int())
    rows = npu.npu_moe_token_unpermute(rows, by_local_expert)
    rows = Send.apply(rows, send, receive, mesh)
    return npu.npu_moe_token_unpermute(rows, by_expert, probs)


def ours(tokens, ids, probs, mesh):
    return moe.combine(*moe.dispatch(tokens, ids, probs, num_experts=EXPERTS, mesh=mesh))


def round_trips(count, mesh):
    """Return the usual round trip and ours, on the same tokens."""
    tokens, seed = torch.randn(count, HIDDEN, requires_grad=True), torch.randn(count, HIDDEN)
    probs, ids = torch.rand(count, EXPERTS).topk(TOP_K)
    probs.requires_grad_()

    def trip(layer):
        y = layer(tokens, ids, probs, mesh)
        return y, *torch.autograd.grad(y, (tokens, probs), seed)

    torch.testing.assert_close(trip(ours), trip(usual), rtol=1e-3, atol=1e-3)
    return lambda: trip(usual), lambda: trip(ours)


def milliseconds(trip):
    """CPU time of the calling thread: neither gloo's copies nor waits for other ranks count."""
    start = time.thread_time()
    trip()
    return (time.thread_time() - start) * 1e3


def peak_mebibytes(trip):
    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    dist.barrier()  # gloo lets go of the last trip's tensors
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = status("VmRSS")
    trip()
    return status("VmHWM") - before


def sent_bytes(trip):
    with Wire() as wire:
        trip()
    return wire.bytes


def paired(measure, trips, turns):
    """Take turns, average each over the ranks, and return the pair with the median ratio."""
    pairs = torch.tensor([[float(measure(trip)) for trip in trips] for _ in range(turns)])
    dist.all_reduce(pairs)
    return statistics.median_low((b / a, a, b) for a, b in (pairs / dist.get_world_size()).tolist())


def measure():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    mesh, mallopt = init_device_mesh("cpu", (4,)), ctypes.CDLL(None).mallopt
    mallopt(MMAP_THRESHOLD, 2**16)  # a freed tensor leaves the resident memory at once
    trips = {count: round_trips(count, mesh) for count in TURNS}
    rows = [("peak memory", "MiB", n, *paired(peak_mebibytes, trips[n], 3)) for n in TURNS]
    mallopt(MMAP_THRESHOLD, 2**25)  # where glibc's own adjustment ends
    mallopt(TRIM_THRESHOLD, 2**26)
    rows += [("time", "ms", n, *paired(milliseconds, trips[n], TURNS[n])) for n in TURNS]
    meshes = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))["ep"], mesh
    sent = [(m.size(), paired(sent_bytes, round_trips(512, m), 1)[0]) for m in meshes]
    if dist.get_rank() == 0:
        print(json.dumps({"rows": rows, "sent": sent}))
    dist.barrier()
    dist.destroy_process_group()


def expected_ratio(ranks, top_k):
    """Under uniform routing: the chance that a token needs a rank, over its slots there."""
    needs = 1 - math.comb(EXPERTS - EXPERTS // ranks, top_k) / math.comb(EXPERTS, top_k)
    extra = 3 * top_k / (4 * HIDDEN)  # ids, probs and their gradient, beside four crossings
    return needs * (1 + extra) / (top_k / ranks)


def draw(sent, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "experts"})
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    ranks = [2, 4, 8, 16, 32, 64]
    axes.axhline(1, color="#999999", linestyle=":")
    for top_k, colour in ((2, "#b9d3ea"), (4, "#6aa3d2"), (8, "#1f6fb2")):
        ratios = [expected_ratio(n, top_k) for n in ranks]
        axes.plot(ranks, ratios, color=colour, label=f"top-{top_k}, calculated")
    axes.plot(*zip(*sent, strict=True), "o", color="black", label=f"top-{TOP_K}, measured")
    axes.set(xscale="log", ylim=(0, 1.05), xlabel=f"Ranks that share {EXPERTS} experts")
    axes.set_ylabel("Bytes sent, over the usual dispatch's")
    axes.set_xticks(ranks, map(str, ranks))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def main():
    output = torchrun(4, "-m", "benchmarks.experts", timeout=900).stdout
    found = json.loads(output.splitlines()[-1])
    print("| what | tokens on a rank | usual | ours | ratio | target |\n" + "|---" * 6 + "|")
    for what, unit, count, ratio, peer, own in found["rows"]:
        target = f"{TARGETS[what]}{' MISSED' * (ratio > TARGETS[what])}"
        print(f"| {what}, {unit} | {count} | {peer:.0f} | {own:.0f} | {ratio:.2f} | {target} |")
    for ranks, ratio in found["sent"]:
        print(f"Bytes on {ranks} ranks: {ratio:.3f}; {expected_ratio(ranks, TOP_K):.3f} calculated")
    draw(found["sent"], Path(__file__).parents[1] / "docs" / "experts.svg")


if __name__ == "__main__":
    measure() if "WORLD_SIZE" in os.environ else main()
