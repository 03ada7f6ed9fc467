"""Define the small ops of this package's own, which a compiler must treat as one step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .._notation.form import Kernel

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
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.npu_sharding, name).default

    def refuse(ctx: object, *grads: object) -> NoReturn:
        raise NotImplementedError(f"{op.name()} has no derivative. Drop create_graph=True.")

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, fake or kernel, "Meta")
    torch.library.register_autograd(
        op, backward or refuse, setup_context=setup_context, lib=_library
    )
    return op
