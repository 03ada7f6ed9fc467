"""Host time of the derivatives that we add, beside the `autograd.Function` a trainer would write.

    python -m benchmarks.derivatives

The trainer calls twins of the ops, which have the same kernels and none of our Python. Each call is
timed on 4 x 8 tensors with the CPU references, and again with kernels that return ready tensors,
which leaves the host's work alone. That changes the process's kernels for good, so run it alone.
"""

import statistics
import time
import warnings

import torch

import npu_sharding  # noqa: F401
from npu_sharding._adapter import internals, ops, registry

TARGET = 1.2
npu, bare = torch.ops.npu, torch.ops.bare
_ours, _twins = torch.library.Library("npu", "FRAGMENT"), torch.library.Library("bare", "DEF")


def idle_kernels():
    rows, column, row, stack = map(torch.ones, [(4, 8), (4, 1), (8,), (2, 8, 8)])

    def product(x, weight, **options):
        return [(stack if options.get("group_type") == 2 else rows).detach()]

    return {
        "npu_add_rms_norm": lambda *_: (rows.detach(), column.detach(), rows.detach()),
        "npu_gemma_rms_norm": lambda *_: (rows.detach(), column.detach()),
        "npu_rms_norm_backward": lambda *_: (rows.detach(), row.detach()),
        "npu_grouped_matmul": product,
    }


def reference_kernels():
    return {name: registry.entries[getattr(npu, name).default].reference for name in idle_kernels()}


def use(kernels):
    for name, kernel in kernels.items():
        if not hasattr(bare, name):
            _twins.define(ops.schema_text(getattr(npu, name).default).removeprefix("npu::"))
        for library in (_ours, _twins):
            internals.python_kernels.discard(f"{library.ns}/{name}/CPU")
            library.impl(name, kernel, "CPU")


class AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x1, x2, gamma):
        y, rstd, x = bare.npu_add_rms_norm(x1, x2, gamma)
        ctx.save_for_backward(x, gamma, rstd)
        return y, x

    @staticmethod
    def backward(ctx, dy, dx):
        through, dgamma = bare.npu_rms_norm_backward(dy, *ctx.saved_tensors)
        dx = through + dx
        return dx, dx, dgamma


class GemmaNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gamma):
        y, rstd = bare.npu_gemma_rms_norm(x, gamma)
        ctx.save_for_backward(x, gamma, rstd)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, gamma, rstd = ctx.saved_tensors
        return bare.npu_rms_norm_backward(dy, x, gamma.float() + 1, rstd)


def grouped(space, x, weight, ends, group_type=0):
    options = {"group_list": ends, "split_item": 2, "group_type": group_type, "group_list_type": 0}
    return space.npu_grouped_matmul([x], [weight], **options)[0]


class Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, ends):
        ctx.save_for_backward(x, weight, ends)
        return grouped(bare, x, weight, ends)

    @staticmethod
    def backward(ctx, dy):
        x, weight, ends = ctx.saved_tensors
        return grouped(bare, dy, weight.mT, ends), grouped(bare, x.mT, dy, ends, 2), None


def cases():
    """Yield a name, the inputs, and the trainer's call and ours."""
    shapes = (4, 8), (4, 8), (8,), (2, 8, 8)
    x, other, gamma, weight = (torch.ones(shape, requires_grad=True) for shape in shapes)
    ends = torch.tensor([1, 4])
    yield "add_rms_norm", (x, other, gamma), AddNorm.apply, lambda *t: npu.npu_add_rms_norm(*t)[::2]
    yield "gemma_rms_norm", (x, gamma), GemmaNorm.apply, lambda *t: npu.npu_gemma_rms_norm(*t)[0]
    yield (
        "grouped_matmul",
        (x, weight),
        lambda *t: Grouped.apply(*t, ends),
        lambda *t: grouped(npu, *t, ends),
    )


def seconds(call, inputs, backward, repeats=30):
    grad = torch.ones(4, 8)
    start = time.thread_time()
    for _ in range(repeats):
        y = call(*inputs)
        if backward:
            torch.autograd.grad(y, inputs, (grad, grad) if isinstance(y, tuple) else grad)
    return (time.thread_time() - start) / repeats


def ratios(turns=41):
    """Yield the name, the trainer's seconds and ours in the turn with the median ratio."""
    for name, inputs, *calls in cases():
        for what in ("forward and backward", "forward", "under no_grad"):
            with torch.set_grad_enabled(what != "under no_grad"):
                both = what == "forward and backward"
                pairs = [[seconds(call, inputs, both) for call in calls] for _ in range(turns)]
            middle = statistics.median_low((ours / peer, peer, ours) for peer, ours in pairs)
            yield f"{name}, {what}", *middle[1:]


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced
    for title, kernels in (("CPU references", reference_kernels()), ("Idle", idle_kernels())):
        use(kernels)
        print(f"\n{title}\n\n| call | Function, us | ours, us | ratio | target |\n|{'---|' * 5}")
        for name, peer, ours in ratios():
            figures = f"{peer * 1e6:.1f} | {ours * 1e6:.1f} | {ours / peer:.2f}"
            print(f"| {name} | {figures} | {TARGET}{' MISSED' * (ours / peer > TARGET)} |")
