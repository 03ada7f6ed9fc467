"""Keep the row counts, which change with each routing, from causing new graphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .._adapter.internals import compiler_names

F = TypeVar("F", bound=Callable[..., Any])
maybe_mark_dynamic, TracingContext = compiler_names()
_graph_numbers = itertools.count(1)


@torch.compiler.assume_constant_result
def _captures_scalars() -> bool:
    return TracingContext.get().fake_mode.shape_env.allow_scalar_outputs


@torch.compiler.assume_constant_result
def _number_of_traced_graph() -> int:
    return vars(TracingContext.get()).setdefault("npu_sharding_number", next(_graph_numbers))


def graph_number() -> int:
    """Return a constant that tells this graph from the process's others, or 0 outside a graph."""
    return _number_of_traced_graph() if torch.compiler.is_compiling() else 0


def traced_or_eager(function: F) -> Callable[[], F]:
    """Return a getter of `function`, which a graph holds only if it can hold counts it has read."""
    uncompiled = torch.compiler.disable(function)
    return lambda: function if torch.compiler.is_compiling() and _captures_scalars() else uncompiled


def custom_op_when_compiling(fake: Callable[..., Any]) -> Callable[[F], F]:
    """In a graph, make the function one op, so that it may branch on counts and values."""

    def decorate(function: F) -> F:
        op = torch.library.custom_op(f"npu_sharding::moe_{function.__name__}", mutates_args=())
        compiled = op(function)
        compiled.register_fake(fake)
        return cast(
            F, lambda *args: (compiled if torch.compiler.is_compiling() else function)(*args)
        )

    return decorate


def mark_length_dynamic(*tensors: torch.Tensor) -> None:
    """Tell the graph that follows a break not to fix dim 0."""
    for tensor in () if torch.compiler.is_compiling() else tensors:
        maybe_mark_dynamic(tensor, 0)
