"""The peak memory and the time of the attention references on a GPU, forward and backward in bf16.

    python -m benchmarks.attention_memory

The peer is torch's own fused kernel for dense causal attention. The peak counts the inputs too.
"""

import sys
import time

import torch
import torch.nn.functional as F

import npu_sharding  # noqa: F401

from .tables import table

npu = torch.ops.npu
HEADS, WIDTH = 32, 128
LENGTHS = 8192, 16384, 32768
TARGET_GIB = 6


def leaf(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)


def dense_inputs(length):
    return [leaf(1, HEADS, length, WIDTH) for _ in range(3)]


def peer(length):
    return F.scaled_dot_product_attention(*dense_inputs(length), is_causal=True)


def dense(length, **options):
    inputs = dense_inputs(length)
    return npu.npu_fusion_attention(*inputs, HEADS, "BNSD", scale=WIDTH**-0.5, **options)[0]


def causal(length):
    template = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    return dense(length, atten_mask=template, sparse_mode=2)


def sparse(length):
    """The indexer, attention on its 2048 keys and the loss, at DeepSeek-V3.2's widths."""
    of_indexer = leaf(1, length, HEADS, 128), leaf(1, length, 1, 128), leaf(1, length, HEADS)
    query, key = leaf(1, length, HEADS, 512), leaf(1, length, 1, 512)
    rope = {"query_rope": leaf(1, length, HEADS, 64), "key_rope": leaf(1, length, 1, 64)}
    indices, _ = npu.npu_lightning_indexer(*of_indexer)
    y, *statistics = npu.npu_sparse_flash_attention(
        query, key, key, indices, 576**-0.5, attention_mode=2, return_softmax_lse=True, **rope
    )
    with torch.no_grad():
        npu.npu_sparse_lightning_indexer_grad_kl_loss(
            query, key, *of_indexer, indices, *statistics, 576**-0.5, **rope
        )
    return y


def measure(forward, length):
    """Return the GiB at the peak, and the seconds."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    y = forward(length)
    y.backward(torch.randn_like(y))
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() / 2**30, time.perf_counter() - start


def rows():
    for length in LENGTHS:
        of_peer, _ = measure(peer, length)
        for name, forward in (("causal", causal), ("no mask", dense), ("sparse", sparse)):
            gib, seconds = measure(forward, length)
            verdict = f"{TARGET_GIB} MISSED" if gib >= TARGET_GIB else TARGET_GIB
            yield length, name, of_peer, gib, gib / of_peer, verdict, seconds


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    torch.set_default_device("cuda")
    header = ["tokens", "attention", "peer, GiB", "ours, GiB", "ratio", "target, GiB", "seconds"]
    table(f"Peak memory on {torch.cuda.get_device_name()}", header, rows())
