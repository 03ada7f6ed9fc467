"""An op of your own whose shards must communicate: statistics of logits over a sharded vocabulary.

    torchrun --standalone --nproc-per-node 4 examples/log_probs.py [--device cuda]

`log_probs` gives each row's log-probability of its label, its entropy and its log-sum-exp, as RL
losses and z-loss need them. All three have gradients. The logits never move: the forward pass
reduces four numbers for each row, and the backward pass needs no more.
"""

import argparse

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import npu_sharding
from npu_sharding import Body


def is_label(logits, labels, first):
    """Mark each row's label. `first` is the index in the vocabulary of the logits' column 0."""
    indices = torch.arange(logits.shape[-1], device=logits.device) + first
    return indices == labels[..., None]


def statistics(logits, labels, first, words, reduce):
    """Return the three statistics, from the logits of a range of the vocabulary.

    The range starts at `first`, and the vocabulary has `words` items. `reduce(tensor, op)` combines
    a result with those of the other ranges.
    """
    maximum = reduce(logits.amax(-1).float(), "max")
    shifted = logits - maximum[..., None]  # in fp32, as `maximum` is
    weights = shifted.exp()
    terms = (
        weights.sum(-1),
        (weights * shifted).where(weights > 0, 0).sum(-1),  # a logit may be -inf
        shifted.where(is_label(logits, labels, first), 0).sum(-1),
    )
    total, weighted, chosen = reduce(torch.stack(terms), "sum")
    log_total = total.log()
    log_prob = chosen - log_total
    log_prob = log_prob.where(labels >= 0, 0).where(labels < words, torch.nan)
    entropy = log_total - weighted / total
    lse = maximum + log_total
    return log_prob, entropy, lse


def gradient(d_log_prob, d_entropy, d_lse, logits, labels, entropy, lse, first):
    """Return the gradient of a range of the logits. It needs nothing from the other ranges."""
    log_p = logits - lse[..., None]
    p = log_p.exp()
    d_log_prob = d_log_prob.where(labels >= 0, 0)[..., None]
    factor = d_lse[..., None] - d_log_prob - d_entropy[..., None] * (log_p + entropy[..., None])
    grad = (p * factor).where(p > 0, 0) + d_log_prob * is_label(logits, labels, first)
    return grad.to(logits.dtype).contiguous()


# 1. The op and its backward op, on whole tensors. Either could be a fused kernel.
@torch.library.custom_op("example::log_probs", mutates_args=())
def log_probs(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The results are fp32. A negative label has log-probability 0, and one too large NaN."""
    return statistics(logits, labels, 0, logits.shape[-1], lambda tensor, op: tensor)


@torch.library.custom_op("example::log_probs_backward", mutates_args=())
def log_probs_backward(
    d_log_prob: Tensor,
    d_entropy: Tensor,
    d_lse: Tensor,
    logits: Tensor,
    labels: Tensor,
    entropy: Tensor,
    lse: Tensor,
) -> Tensor:
    return gradient(d_log_prob, d_entropy, d_lse, logits, labels, entropy, lse, 0)


@log_probs.register_fake
def _(logits, labels):
    return tuple(labels.new_empty(labels.shape, dtype=torch.float32) for _ in range(3))


@log_probs_backward.register_fake
def _(d_log_prob, d_entropy, d_lse, logits, labels, entropy, lse):
    return logits.new_empty(logits.shape)


def setup_context(ctx, inputs, output):
    logits, labels = inputs
    _, entropy, lse = output
    ctx.save_for_backward(logits, labels, entropy, lse)


def backward(ctx, d_log_prob, d_entropy, d_lse):
    return log_probs_backward(d_log_prob, d_entropy, d_lse, *ctx.saved_tensors), None


log_probs.register_autograd(backward, setup_context=setup_context)


# 2. The bodies: what a rank runs in place of each op when the vocabulary `v` is sharded.
def forward_body(part, logits, labels):
    def reduce(tensor, op):
        return part.all_reduce(tensor, "v", op)

    return statistics(logits, labels, part.offset("v"), part.size("v"), reduce)


def backward_body(part, **inputs):
    return gradient(**inputs, first=part.offset("v"))


# 3. The specs. A shard of the rows `n` runs the op itself, and a shard of `v` runs the body.
# `all_reduces` gives the shapes of the tensors that the body reduces, which is its cost.
npu_sharding.spec(
    log_probs,
    "logits: *n v, labels: *n -> log_prob: *n | same v, entropy: *n | same v, lse: *n | same v",
    split="n",
    body=Body(forward_body, split="v", all_reduces={"v": ["*n", "3 *n"]}),
    samples=lambda: [(torch.randn(3, 4, 9, requires_grad=True), torch.randint(-1, 9, (3, 4)))],
)
npu_sharding.spec(
    log_probs_backward,
    """d_log_prob: *n, d_entropy: *n, d_lse: *n, logits: *n v, labels: *n, entropy: *n, lse: *n
    -> grad(logits)""",
    split="n",
    body=Body(backward_body, split="v"),
    samples=lambda: [
        (*torch.randn(3, 4), torch.randn(4, 9), torch.randint(-1, 9, (4,)), *torch.rand(2, 4))
    ],
)


def loss(logits, labels):
    """A policy's loss, with an entropy bonus and z-loss."""
    log_prob, entropy, lse = log_probs(logits, labels)
    return (-log_prob - 0.01 * entropy + 1e-4 * lse.square()).mean()


def main(device):
    mesh = init_device_mesh(device, (torch.distributed.get_world_size(),))
    torch.manual_seed(0)
    logits = torch.randn(2, 16, 1000).to(device).requires_grad_()
    labels = torch.randint(1000, (2, 16)).to(device)
    sharded = distribute_tensor(logits, mesh, [Shard(2)])
    loss(sharded, distribute_tensor(labels, mesh, [Replicate()])).backward()
    loss(logits, labels).backward()
    torch.testing.assert_close(sharded.grad.full_tensor(), logits.grad)
    if mesh.get_rank() == 0:
        print(f"The gradient is {sharded.grad.placements[0]!r}, and equals that of one process.")


if __name__ == "__main__":
    from launch import DEVICES, ranks

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    with ranks(parser.parse_args().device) as device:
        main(device)
