"""Run a call with other tensors as its modules' parameters and buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

T = TypeVar("T")


class Modules(nn.Module):
    """The modules of a call: the callable itself or the object of a method, and any arguments.

    They are its children `module`, `module1` and so on, so that one `functional_call` can swap the
    tensors of them all.
    """

    def __init__(self, op: object, arguments: Iterable[object]) -> None:
        super().__init__()
        candidates = [getattr(op, "__self__", op), *arguments]
        modules = [candidate for candidate in candidates if isinstance(candidate, nn.Module)]
        for number, module in enumerate(modules):
            self.add_module(f"module{number}" if number else "module", module)
        if any(isinstance(module, FSDPModule) for module in self.modules()):
            raise ValueError(
                "fully_shard manages this module's parameters, so whole ones cannot take their "
                "place. Pass the module before fully_shard is applied."
            )

    def tensors(self) -> dict[str, Tensor]:
        """Return the parameters and buffers, by names such as `module.weight`."""
        return {**dict(self.named_parameters()), **dict(self.named_buffers())}

    def run_with(self, tensors: dict[str, Tensor], function: Callable[[], T]) -> T:
        """Call `function` while the modules hold these tensors, and then restore their own."""
        return torch.func.functional_call(self, dict(tensors), (function,))

    def forward(self, function: Callable[[], T]) -> T:
        return function()

    @contextmanager
    def without_dtensor_hooks(self) -> Iterator[None]:
        """Set aside the hooks by which `parallelize_module` turns inputs into DTensors and back."""
        hook_dicts = []
        for module in self.modules():
            hook_dicts += [module._forward_pre_hooks, module._forward_hooks]
        saved = [dict(hooks) for hooks in hook_dicts]
        for hooks in hook_dicts:
            for key, hook in list(hooks.items()):
                defined_in = getattr(hook, "__module__", None) or ""
                if defined_in.startswith("torch.distributed.tensor"):
                    del hooks[key]
        try:
            yield
        finally:
            for hooks, original in zip(hook_dicts, saved, strict=True):
                hooks.clear()
                hooks.update(original)
