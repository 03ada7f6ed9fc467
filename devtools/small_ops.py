"""Ops to try `draft` on, each with all of its true rules, worked out by hand.

An argument is a shape for a random fp32 tensor, or a function that makes a tensor, or a scalar.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from npu_sharding import Form


class Case(NamedTuple):
    function: Any
    arguments: tuple
    truth: Form

    def sample(self):
        return tuple(
            torch.randn(a) if isinstance(a, tuple) else a() if callable(a) else a
            for a in self.arguments
        )


KERNELS: dict[str, Case] = {}
TRAPS: dict[str, Case] = {}


def case(table, arguments, pattern, split="", linear=(), **sizes):
    def add(function):
        truth = Form(pattern, split=split, linear=linear, sizes=sizes)
        table[function.__name__] = Case(function, tuple(arguments), truth)
        return function

    return add


def integers(*values, dtype=torch.int64):
    return lambda: torch.tensor(values, dtype=dtype)


# Norms


@case(KERNELS, [(4, 5, 8), (8,), 1e-6], "x: b s d, w: d -> y: b s d", "b s", "w")
def rms_norm(x, w, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * w


@case(KERNELS, [(4, 8), (8,), (8,)], "x: b d, w: d, bias: d -> y: b d", "b", "w bias")
def layer_norm(x, w, bias):
    return F.layer_norm(x, x.shape[-1:]) * w + bias


@case(KERNELS, [(4, 8), (4, 8), (8,)], "x: b d, r: b d, w: d -> y: b d, z: b d", "b", "w -> y")
def add_norm(x, r, w):
    return rms_norm(x + r, w, 1e-6), x + r


@case(KERNELS, [(5, 12, 7), 4], "x: b (n 3) s -> y: b (n 3) s", "b n", groups="n")
def group_norm(x, groups):
    return F.group_norm(x, groups)


@case(KERNELS, [(4, 6)], "x: b d -> y: b d", "b")
def l2_norm(x):
    return F.normalize(x, dim=-1)


@case(KERNELS, [(4, 6), (), (6,)], "x: b d, alpha:, w: d -> y: b d", "b d", "w")
def dynamic_tanh(x, alpha, w):
    return torch.tanh(alpha * x) * w


# GLUs and activations


@case(KERNELS, [(4, 6), (4, 6)], "gate: b d, up: b d -> y: b d", "b d", "up")
def geglu(gate, up):
    return F.gelu(gate) * up


@case(KERNELS, [(5, 8)], "x: b (2 h) -> y: b h", "b h")
def packed_swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@case(KERNELS, [(5, 8)], "x: b (h 2) -> y: b h", "b h")
def interleaved_glu(x):
    return x[..., ::2].sigmoid() * x[..., 1::2]


@case(KERNELS, [(4, 5, 6), (6,)], "x: b s d, bias: d -> y: b s d", "b s d")
def bias_gelu(x, bias):
    return F.gelu(x + bias)


@case(
    KERNELS,
    [(4, 5, 8), (1, 5, 4), (1, 5, 4)],
    "x: b s (2 h), cos: 1 s h, sin: 1 s h -> y: b s (2 h)",
    "b s h",
    ["x", "cos sin"],
)
def rotary(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


# Gating and losses


@case(KERNELS, [(5, 8), 2], "logits: b e, -> w: b k, ids: b k", "b")
def top_k_gate(logits, k):
    return tuple(logits.softmax(-1).topk(k))


@case(KERNELS, [(4, 5, 6), (4, 5)], "x: b n d, gate: b n -> y: b n d", "b n d", "x")
def head_gate(x, gate):
    return x * gate.sigmoid().unsqueeze(-1)


@case(KERNELS, [(6, 4)], "logits: b e -> load: e | sum b", "b")
def expert_load(logits):
    return logits.softmax(-1).sum(0)


@case(KERNELS, [(4, 7), integers(3, 0, 6, 2)], "logits: b c, target: b -> loss: b", "b")
def cross_entropy(logits, target):
    return logits.logsumexp(-1) - logits[torch.arange(len(target)), target]


@case(KERNELS, [(4, 6), (4, 6)], "p: b c, q: b c -> loss: | sum b", "b")
def kl_divergence(p, q):
    return (p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum()


# Quantisation


@case(KERNELS, [(4, 6)], "x: b d -> q: b d, scale: b", "b")
def row_quantise(x):
    scale = x.abs().amax(-1) / 127
    return (x / scale.unsqueeze(-1)).round().to(torch.int8), scale


@case(KERNELS, [(5, 32)], "x: b (n 8) -> y: b (n 8)", "b n")
def block_fake_quantise(x):
    blocks = x.unflatten(-1, (-1, 8))
    scale = blocks.abs().amax(-1, keepdim=True) / 7
    return ((blocks / scale).round() * scale).flatten(-2)


@case(
    KERNELS,
    [lambda: torch.randint(-99, 99, (5, 16), dtype=torch.int8), (5, 4)],
    "q: b (n 4), scale: b n -> y: b (n 4)",
    "b n",
    ["scale", "q"],
)
def block_dequantise(q, scale):
    return q * scale.repeat_interleave(4, -1)


@case(KERNELS, [(4, 6), ()], "x: b d, scale: -> q: b d, amax: | max b d", "b d")
def cast_to_fp8(x, scale):
    return (x * scale).clamp(-448, 448).to(torch.float8_e4m3fn), x.abs().amax()


# Scans, convolutions and products


@case(KERNELS, [(4, 5, 6)], "x: b s d -> y: b s d", "b d", "x")
def running_sum(x):
    return x.cumsum(1)


@case(KERNELS, [(4, 3, 6), (4, 3, 6)], "a: b s d, x: b s d -> y: b s d", "b d", "x")
def gated_scan(a, x):
    states = [x[:, 0]]
    for t in range(1, x.shape[1]):
        states.append(a[:, t].sigmoid() * states[-1] + x[:, t])
    return torch.stack(states, 1)


@case(KERNELS, [(4, 6, 7), (6, 3)], "x: b d s, w: d k -> y: b d s", "b d")
def causal_conv(x, w):
    return F.silu(F.conv1d(F.pad(x, (w.shape[1] - 1, 0)), w.unsqueeze(1), groups=len(w)))


@case(
    KERNELS, [(4, 5, 9), (6, 5, 3)], "x: b c s, w: o c k -> y: b o t | sum c", "b c o", ["x", "w"]
)
def conv(x, w):
    return F.conv1d(x, w)


@case(KERNELS, [(4, 6), (5, 6)], "x: m k, w: n k -> y: m n | sum k", "m k n", ["x", "w"])
def matmul(x, w):
    return x @ w.T


@case(
    KERNELS,
    [(4, 5, 6), (4, 7, 6), (4, 7, 8)],
    "q: n s d, k: n t d, v: n t e -> y: n s e",
    "n s e",
    "v",
)
def attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


# Lookups, cache writes and optimizers


@case(KERNELS, [(7, 6), integers(3, 0, 6, 3)], "table: v d, ids: b -> y: b d", "b d", "table")
def embedding(table, ids):
    return F.embedding(ids, table)


@case(
    KERNELS,
    [(7, 4, 6), (5, 4, 6), integers(3, 0, 6, 2, 5)],
    "cache: p n d, new: s n d, slots: s -> y: p n d",
    "n d",
    "cache new",
)
def paged_cache_write(cache, new, slots):
    return cache.index_copy(0, slots, new)


@case(KERNELS, [(4, 7, 6), (4, 6), 3], "cache: b s d, new: b d -> y: b s d", "b d", "cache new")
def decode_cache_write(cache, new, position):
    cache = cache.clone()
    cache[:, position] = new
    return cache


@case(KERNELS, [(6,), (6,), (6,), 0.1], "p: n, m: n, g: n -> y: n, z: n", "n", "p m g")
def momentum_step(p, m, g, rate):
    m = 0.9 * m + g
    return p - rate * m, m


# Traps: thresholds that the sample never reaches

ROWS = "x: b d -> y: b d"


@case(TRAPS, [(4, 6), (4, 6)], "g: b d, x: b d -> y: b d", "b d")
def clamped_swiglu(g, x):
    return F.silu(g.clamp(max=70)) * x.clamp(-70, 70)


@case(TRAPS, [(4, 6)], ROWS)
def clip_by_global_norm(x):
    return x * (1e4 / x.norm()).clamp(max=1)


@case(TRAPS, [(6, 4)], ROWS)
def expert_capacity(x):
    chosen = x == x.amax(-1, keepdim=True)
    return x * (chosen.cumsum(0) <= 64)


@case(TRAPS, [(4, 6)], "x: b d -> y: b d, flag: | max b d", "b d")
def overflow_flag(x):
    return x.tanh(), x.isnan().any().float()


@case(TRAPS, [(4, 6)], ROWS)
def skip_on_a_sentinel(x):
    return x * 0 if (x == -12345).any() else x.tanh()


@case(TRAPS, [(4, 6)], ROWS, "b d")
def flush_tiny_values(x):
    return x * (x.abs() > 1e-30)


# Traps: counts over the batch


@case(TRAPS, [(4, 7), integers(3, 0, 6, 2)], "x: b c, target: b -> y: b")
def scale_by_ignored_labels(x, target):
    return F.cross_entropy(x, target, reduction="none") / (1 + (target == -100).sum())


@case(TRAPS, [(4, 6)], "x: b d -> y: d", "d", "x")
def batch_mean(x):
    return x.mean(0)


@case(TRAPS, [(4, 6)], "x: b d -> y: d | sum b", "b d")
def count_of_outliers(x):
    return (x.abs() > 1e30).sum(0)


@case(TRAPS, [(4, 6), integers(5, 1, 3, 0)], "x: b d, ids: b -> y: b d", "d", "x")
def scale_by_frequency(x, ids):
    return x / (ids.unsqueeze(0) == ids.unsqueeze(1)).sum(1, keepdim=True)


@case(TRAPS, [(4, 6)], ROWS, "d", "x")
def damp_large_batches(x):
    return x * min(1.0, 512 / len(x))


# Traps: values that depend on a position


@case(TRAPS, [(4, 6, 6)], "x: n s t -> y: n s t")
def masked_alibi(x):
    slopes = 2.0 ** -torch.arange(1.0, len(x) + 1).view(-1, 1, 1)
    distance = torch.arange(x.shape[2]) - torch.arange(x.shape[1]).unsqueeze(1)
    return (x + slopes * distance).masked_fill(distance > 0, -1e9)


@case(TRAPS, [(4, 6)], ROWS, "b", "x")
def scale_long_context(x):
    return x * (1 + torch.arange(x.shape[1]) // 8192)


@case(TRAPS, [(4, 6)], "x: b d -> y: b d", "b", "x")
def truncate(x):
    return x[:, :2048] * 2


@case(TRAPS, [(6, 4)], ROWS, "d", "x")
def centre_large_batches(x):
    return x - x.mean(0) if len(x) > 1000 else x * 2


@case(TRAPS, [(4, 6), integers(0, 0, 0, 0)], "x: b d, shift: b -> y: b d", "d", "x")
def shift_rows_by_zero(x, shift):
    return x[(torch.arange(len(x)) + shift) % len(x)]


# Traps: sizes that are equal by chance


@case(TRAPS, [(6, 6), (6,)], "x: b d, w: d -> y: b d", "b", "w")
def square_norm(x, w):
    return F.softmax(x, -1) * w


@case(TRAPS, [(4, 4), 4], "x: b e -> y: b k", "b")
def top_k_of_all(x, k):
    return x.topk(k).values


@case(TRAPS, [(4, 6), integers(0, 1, 2, 3)], "x: v d, ids: b -> y: b d", "b d", "x")
def lookup_in_order(x, ids):
    return x[ids]


@case(TRAPS, [(5, 4)], ROWS, "b", "x")
def roll_by_half(x):
    return x.roll(2, 1)
