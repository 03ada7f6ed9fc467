"""Define the small ops of this package's own, which a compiler must treat as one step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._errors import SpecError
from .._notation.form import Kernel
from .._notation.signature import Signature
from . import internals, ops

_library = torch.library.Library("npu_sharding", "FRAGMENT")


def helper_op(
    schema: str,
    kernel: Kernel,
    fake: Kernel | None = None,
    backward: Kernel | None = None,
    setup_context: Callable[..., None] | None = None,
) -> Any:
    """Define an op in `torch.ops.npu_sharding`, which the compiler does not look into.

    It does what `torch.library.custom_op` does, without that function's slow search of all modules.

    Args:
        schema: such as `"halve(Tensor x) -> Tensor"`. The op changes no input, and returns none.
        kernel: what runs on every device. It takes the schema's arguments, in order.
        fake: what runs on fake tensors; by default `kernel`.
        backward: as for `torch.library.register_autograd`. Without it, a backward pass raises.
        setup_context: likewise.
    """
    _require_functional(ops.parse_signature(schema))
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.npu_sharding, name).default

    def refuse(ctx: object, *grads: object) -> NoReturn:
        raise NotImplementedError(f"{op.name()} has no derivative. Drop create_graph=True.")

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, fake or kernel, "Meta")
    internals.register_autograd(op, backward or refuse, setup_context, _library)
    return op


def _require_functional(signature: Signature) -> None:
    """Refuse what the autograd kernel would get wrong."""
    if not signature.returns:
        raise SpecError(f"{signature.name} returns nothing. Let it return its result.")
    for name in signature.tensors:
        parameter = signature.parameters[name]
        if parameter.mutated or name in signature.returned_inputs.values():
            raise SpecError(f"{signature.name} changes or returns '{name}'. Return a new tensor.")
        if parameter.keyword_only:
            raise SpecError(f"{signature.name}: '{name}' is keyword-only. Put it before the '*'.")


def _save_count(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    ctx.count = len(inputs[1])


# For `_runtime.collectives.depending_on`, which says what it is for.
helper_op(
    "depending_on(Tensor tensor, Tensor[] dependencies) -> Tensor",
    lambda tensor, dependencies: tensor.clone(),
    backward=lambda ctx, grad: (grad, [None] * ctx.count),
    setup_context=_save_count,
)
