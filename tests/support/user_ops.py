"""Ops as users write them. Tests give them specs."""

import torch
from torch import Tensor
from torch.library import custom_op


@custom_op("tests::scale_rows", mutates_args=())
def scale_rows(x: Tensor, w: Tensor) -> Tensor:
    return x * w


@custom_op("tests::scale_rows_backward", mutates_args=())
def scale_rows_backward(dy: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    return dy * w, (dy * x).sum_to_size(w.shape)


scale_rows.register_fake(lambda x, w: torch.empty_like(x))
scale_rows_backward.register_fake(lambda dy, x, w: (torch.empty_like(x), torch.empty_like(w)))
scale_rows.register_autograd(
    lambda ctx, dy: scale_rows_backward(dy, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@custom_op("tests::softmax", mutates_args=())
def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


@custom_op("tests::totals", mutates_args=())
def totals(x: Tensor) -> Tensor:
    return x.sum(0)


@custom_op("tests::accumulate", mutates_args=("total",))
def accumulate(total: Tensor, x: Tensor) -> None:
    total.add_(x)


@custom_op("tests::doubles", mutates_args=())
def doubles(xs: list[Tensor], shift: Tensor | None = None) -> list[Tensor]:
    return [x * 2 + (0 if shift is None else shift) for x in xs]


@custom_op("tests::noisy", mutates_args=())
def noisy(x: Tensor) -> Tensor:
    return x + torch.rand_like(x)


@custom_op("tests::head_means", mutates_args=())
def head_means(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).mean(-1)


_library = torch.library.Library("tests", "FRAGMENT")
_library.define("biased(Tensor x, *, Tensor? bias=None) -> (Tensor, Tensor?, int)")
_library.impl(
    "biased",
    lambda x, bias=None: (
        (x + 0, None, x.shape[1]) if bias is None else (x + bias, bias * 2, x.shape[1])
    ),
    "CompositeExplicitAutograd",
)
biased = torch.ops.tests.biased
