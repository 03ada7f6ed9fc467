"""Time of each reference, beside its formula in plain PyTorch, at Llama-8B sizes in bf16."""

import timeit

import torch
import torch.nn.functional as F

import npu_sharding  # noqa: F401

npu = torch.ops.npu
T, H, K = 2048, 4096, 4


def norm(x, gamma):
    x = x.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * gamma).bfloat16()


def norm_backward(dy, x, gamma, rstd):
    normed, scaled = x.float() * rstd, dy.float() * gamma
    dx = rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    return dx.bfloat16(), (dy * normed).sum(0)


def turn(x):
    a, b = x.chunk(2, -1)
    return torch.cat((-b, a), -1)


def rotary(x, cos, sin):
    x = x.float()
    return (x * cos + turn(x) * sin).bfloat16()


def rotary_backward(g, x, cos, sin):
    g, x = g.float(), x.float()
    return (g * cos - turn(g * sin)).bfloat16(), (g * x).sum(2), (g * turn(x)).sum(2)


def permute(tokens, ids):
    order = ids.flatten().argsort(stable=True)
    return tokens[order // K], order.argsort()


def unpermute(rows, slots, probs):
    return (rows[slots].view(T, K, H).float() * probs[..., None]).sum(1).bfloat16()


def unpermute_grad(rows, g, slots, probs):
    g = g.float()[:, None]
    spread = (g * probs[..., None]).bfloat16().flatten(0, 1)
    return torch.empty_like(rows).index_copy_(0, slots.long(), spread), (
        g * rows[slots].view(T, K, H)
    ).sum(2)


def swiglu(x):
    a, b = x.float().chunk(2, -1)
    return (F.silu(a) * b).bfloat16()


def attention(q, k, v):
    k, v = (t.float().repeat_interleave(4, 1) for t in (k, v))
    return ((q.float() @ k.mT * 0.1).softmax(-1) @ v).bfloat16()


def cross_entropy(logits, target):
    log_prob = logits.float().log_softmax(1)
    return F.nll_loss(log_prob, target), log_prob.bfloat16()


def grouped(x, weight, counts):
    return torch.cat([a @ w for a, w in zip(x.split(counts.tolist()), weight, strict=True)])


def cases():
    def bf16(*shape):
        return torch.randn(shape).bfloat16()

    x, gamma, q, table = bf16(T, H), bf16(H), bf16(1, T, 32, 128), bf16(1, T, 1, 128)
    rows, slots, probs = bf16(T * K, H), torch.randperm(T * K, dtype=torch.int32), bf16(T, K)
    yield "rms_norm", npu.npu_rms_norm, norm, (x, gamma)
    yield (
        "rms_norm_backward",
        npu.npu_rms_norm_backward,
        norm_backward,
        (x, x, gamma, torch.rand(T, 1)),
    )
    yield "add_rms_norm", npu.npu_add_rms_norm, lambda a, b, g: norm(a + b, g), (x, x, gamma)
    yield "rotary_mul", npu.npu_rotary_mul, rotary, (q, table, table)
    yield "rotary_mul_backward", npu.npu_rotary_mul_backward, rotary_backward, (q, q, table, table)
    yield "permute", npu.npu_moe_token_permute, permute, (x, torch.randint(64, (T, K)))
    yield (
        "permute_grad",
        lambda g, s: npu.npu_moe_token_permute_grad_v2(g, s, T, g.dtype, K),
        lambda g, s: g[s].view(T, K, H).float().sum(1).bfloat16(),
        (rows, slots),
    )
    yield "unpermute", npu.npu_moe_token_unpermute, unpermute, (rows, slots, probs)
    yield (
        "unpermute_grad",
        npu.npu_moe_token_unpermute_grad,
        unpermute_grad,
        (rows, x, slots, probs),
    )
    yield "swiglu", npu.npu_swiglu, swiglu, (bf16(T, 2 * 14336),)
    heads = bf16(1, 32, 1024, 128), bf16(1, 8, 1024, 128), bf16(1, 8, 1024, 128)
    yield (
        "fusion_attention",
        lambda *t: npu.npu_fusion_attention(*t, 32, "BNSD", scale=0.1),
        attention,
        heads,
    )
    yield (
        "cross_entropy_loss",
        npu.npu_cross_entropy_loss,
        cross_entropy,
        (bf16(256, 128256), torch.arange(256)),
    )
    options = {"group_list_type": 1, "group_type": 0, "split_item": 2}
    experts = x[:256], bf16(8, H, 1024), torch.tensor([90, 10, 40, 0, 60, 20, 30, 6])
    yield (
        "grouped_matmul",
        lambda x, w, n: npu.npu_grouped_matmul([x], [w], group_list=n, **options),
        grouped,
        experts,
    )


def ratios():
    for name, op, formula, args in cases():
        turns = [
            [timeit.timeit(lambda f=f, a=args: f(*a), number=1) for f in (formula, op)]
            for _ in range(5)
        ]
        yield name, *map(min, zip(*turns, strict=True)), 1.5
