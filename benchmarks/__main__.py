"""Print every figure beside its peer and its target, and draw the charts in docs/."""

import importlib.util
import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import npu_sharding
from benchmarks import attention, host_time, planner_gap, quantised, references
from benchmarks.tables import table, timed
from devtools.brute_force import shortest_route
from devtools.processes import torchrun


def draw(rows, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "bytes"})
    figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
    names, peer, ours, _ = zip(*(row for row in rows if row[1] or row[2]), strict=True)
    for shift, values, label, colour in (
        (-0.2, peer, "torch-npu 2.13.0", "#999999"),
        (0.2, ours, "npu_sharding", "#1f6fb2"),
    ):
        bars = axes.barh(
            [n + shift for n in range(len(names))], values, 0.4, label=label, color=colour
        )
        axes.bar_label(bars, fmt="%.3g", padding=3)
    axes.set_yticks(range(len(names)), names)
    axes.set_xlabel("MiB sent per rank, forward and backward (4 ranks, fp32)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def draw_scaling(path):
    ranks = [2**n for n in range(1, 9)]
    rows = [attention.scaling(n) for n in ranks]
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.4), layout="constrained")
    titles = (
        "MiB sent per rank, forward and backward",
        "MiB that a rank keeps for the backward pass",
    )
    for column, (axes, title) in enumerate(zip(panels, titles, strict=True), 1):
        axes.plot(ranks, [row[column] / 2**20 for row in rows], color="#cccccc", zorder=1)
        for rule, label, colour in (
            ("split n", "trade for heads", "#1f6fb2"),
            ("split s", "gather the keys", "#d9730d"),
        ):
            chosen = [
                (n, row[column] / 2**20)
                for n, row in zip(ranks, rows, strict=True)
                if row[0].startswith(rule)
            ]
            axes.scatter(*zip(*chosen, strict=True), color=colour, label=label)
        axes.set(xscale="log", xlabel="ranks", ylim=(0, None))
        axes.set_title(title, fontsize=10)
        axes.set_xticks(ranks, map(str, ranks))
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    panels[1].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})
    return [
        (n, rule, sent / 2**20, kept / 2**20)
        for n, (rule, sent, kept) in zip(ranks, rows, strict=True)
    ]


def main():
    if importlib.util.find_spec("torch_npu") is None:
        sys.exit("The peer is torch-npu, which is not installed here. Run ./dev bench.")
    torch.set_num_threads(1)
    npu_sharding.stand_in()  # the wheel's Meta kernel of attention asks for the device
    sent = json.loads(torchrun(4, "-m", "benchmarks.bytes_sent").stdout.splitlines()[-1])
    table("MiB sent per rank", ["call", "peer", "ours", "target"], sent["rules"])
    draw(sent["rules"], Path(__file__).parents[1] / "docs" / "bytes.svg")
    table(
        "Attention: bytes sent per rank, over those of the whole query",
        ["call", "peer", "Ulysses by hand", "ours", "target"],
        json.loads(torchrun(4, "-m", "benchmarks.attention").stdout.splitlines()[-1]),
    )
    table(
        "Attention over 128k tokens, MiB per rank",
        ["ranks", "rule", "sent", "kept"],
        draw_scaling(Path(__file__).parents[1] / "docs" / "attention.svg"),
    )
    ours, usual = sent["experts"]
    table(
        "MiB sent per rank by expert parallelism",
        ["row per expert", "ours", "ratio", "target"],
        [(usual, ours, ours / usual, 0.5)],
    )
    table(
        "MiB sent per rank by tensor-parallel experts in MXFP8",
        ["peer", "ours", "ours in bf16"],
        [quantised.mebibytes()],
    )
    table(
        "Host time, ms",
        ["call", "peer", "ours", "ratio", "target"],
        timed(host_time.ratios(), 1e-3),
    )
    meshes = [(8,), (8192,), *((2,) * n for n in (2, 3, 4, 6, 8))]
    table(
        "Planning time, ms",
        ["mesh", "ms"],
        (("x".join(map(str, m)), host_time.planning(m) * 1e3) for m in meshes),
    )
    table(
        "Bytes of the chosen plan, over those of the cheapest",
        ["mesh dims", "fraction that is cheapest", "mean", "worst"],
        ((ndim, *planner_gap.gap(ndim)) for ndim in (2, 3, 4)),
    )
    table(
        "The same, if the cheapest plan may redistribute by the shortest route",
        ["mesh dims", "fraction that is cheapest", "mean", "worst"],
        ((ndim, *planner_gap.gap(ndim, shortest_route)) for ndim in (2, 3, 4)),
    )
    resident, in_use = host_time.cache_megabytes()
    costs = [
        ("100,000 shapes, MB in use", in_use, 20),
        ("100,000 shapes, MB with the allocator's free pages", resident, 20),
    ]
    table("Fixed costs", ["what", "ours", "target"], costs)
    table(
        "References, ms",
        ["op", "plain PyTorch", "ours", "ratio", "target"],
        timed(references.ratios(), 1e-3),
    )


main()
