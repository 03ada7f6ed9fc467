"""Keep `torch.compile` from making a new graph whenever the number of rows changes."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from .._adapter.internals import compiler_names

P = ParamSpec("P")
R = TypeVar("R")

maybe_mark_dynamic, TracingContext = compiler_names()
_graph_ids = itertools.count(1)


@torch.compiler.assume_constant_result
def _captures_scalar_outputs() -> bool:
    """Whether the graph that is being traced can hold `tolist()` without a graph break."""
    return TracingContext.get().fake_mode.shape_env.allow_scalar_outputs


@torch.compiler.assume_constant_result
def _id_of_traced_graph() -> int:
    # Dynamo makes a TracingContext for each graph, so an id that is stored on it lasts as long.
    return vars(TracingContext.get()).setdefault("npu_sharding_graph_id", next(_graph_ids))


def graph_id() -> int:
    """Return a constant that tells this graph from the process's others, or 0 in eager mode."""
    return _id_of_traced_graph() if torch.compiler.is_compiling() else 0


def traced_or_eager(function: Callable[P, R]) -> Callable[[], Callable[P, R]]:
    """Return a getter of `function` that has Dynamo trace either all of it or none of it.

    It is traced only under `capture_scalar_outputs`. Otherwise the graph would break where the row
    counts are read, and the rest of the function would be compiled for those counts.
    """
    eager = torch.compiler.disable(function)

    def get() -> Callable[P, R]:
        if torch.compiler.is_compiling() and _captures_scalar_outputs():
            return function
        return eager

    return get


def custom_op_when_compiling(
    fake: Callable[..., object],
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function one custom op in a graph, so that it may branch on counts and values.

    `fake` is the op's fake kernel. In eager mode the function is called directly.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        name = f"npu_sharding::moe_{function.__name__}"
        op = torch.library.custom_op(name, mutates_args=())(function)
        op.register_fake(fake)

        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_compiling():
                return op(*args, **kwargs)
            return function(*args, **kwargs)

        return call

    return decorate


def mark_length_dynamic(*tensors: Tensor) -> None:
    """After an eager `dispatch`, keep the caller's next graph from specializing on dim 0."""
    if torch.compiler.is_compiling():
        return
    for tensor in tensors:
        maybe_mark_dynamic(tensor, 0)
