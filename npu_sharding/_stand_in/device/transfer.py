"""What `patches.for_transfer_to_npu` puts in place of torch's own, to run CUDA code on the NPU."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .replacements import class_that_makes

Function = Callable[..., Any]

#: The functions of `torch` that take a device.
TORCH_FUNCTIONS = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_strided eye full
    full_like get_autocast_dtype get_device_module hamming_window hann_window is_autocast_enabled
    kaiser_window linspace load logspace normal ones ones_like rand rand_like randint randint_like
    randn randn_like randperm scalar_tensor set_autocast_dtype set_autocast_enabled
    set_default_device tensor tril_indices triu_indices zeros zeros_like
"""


def _npu_for_cuda(value: object) -> object:
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, str) and re.fullmatch(r"cuda(:\d+)?", value):
        return value.replace("cuda", "npu")
    if isinstance(value, dict):  # `map_location`
        return {key: _npu_for_cuda(item) for key, item in value.items()}
    return value


def _with_arguments_changed(function: Function, change: Callable[[object], object]) -> Function:
    @wraps(function)
    def wrapper(*args: object, **kwargs: object) -> object:
        return function(*map(change, args), **{name: change(x) for name, x in kwargs.items()})

    return wrapper


def with_npu_for_cuda(function: Function) -> Function:
    return _with_arguments_changed(function, _npu_for_cuda)


def class_with_npu_for_cuda(original: type) -> type:
    return class_that_makes(original, _with_arguments_changed(original, _npu_for_cuda))


def with_hccl_for_nccl(function: Function) -> Function:
    def change(value: object) -> object:
        if isinstance(value, str) and re.fullmatch(
            r"([\w:]+,)*(cuda:)?nccl(,[\w:]+)*", value, re.I
        ):
            return value.lower().replace("cuda:", "npu:").replace("nccl", "hccl")
        return _npu_for_cuda(value)

    return _with_arguments_changed(function, change)


def move_to_npu(
    tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any
) -> Tensor:
    return tensor.to("npu" if device is None else device, non_blocking=non_blocking, **options)


def submodules(npu: ModuleType) -> dict[str, ModuleType]:
    """Return `torch.npu` and its submodules, by what follows `torch.cuda` in their twins' names."""
    return {"": npu, ".amp": npu.amp, ".memory": npu.memory, ".random": npu.random}


def shared_members(submodule: str, module: ModuleType) -> dict[str, object]:
    """Return the module's public functions and classes that `torch.cuda` has too."""
    cuda = importlib.import_module(f"torch.cuda{submodule}")
    return {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and not inspect.ismodule(value) and hasattr(cuda, name)
    }


def for_cuda(member: Any) -> object:
    if inspect.isclass(member):
        return class_with_npu_for_cuda(member)
    return with_npu_for_cuda(member) if callable(member) else member
