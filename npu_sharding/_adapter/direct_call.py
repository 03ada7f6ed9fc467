"""The fast path, for the commonest plan: unwrap, call the op or its `kernel=`, and wrap.

Its host time counts in each call. Whatever follows from the plan is worked out once, and a call
visits only the arguments that change.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled
from torch.distributed.tensor import DTensor

from .._notation.form import Kernel
from .._notation.signature import Arguments, parameters_of
from .._runtime.local_call import LocalCall
from .._runtime.redistribution import in_dim_order
from .dtensors import local_of
from .internals import ABOVE_PYTHON_KEYS, increment_versions, is_any_autocast_enabled, without_keys

if TYPE_CHECKING:
    from .prepared import PreparedCall

#: Turns an argument into what this rank's kernel gets.
_Localize = Callable[[Any], object]
_NO_OUTPUT: Any = None, None, None
_new = DTensor.__new__  # for `dtensors.wrap`, inlined


class DirectCall:
    """Runs the calls that pass their arguments as this one does, and redistribute nothing."""

    def __init__(
        self,
        prepared: PreparedCall,
        local_call: LocalCall,
        args: tuple[object, ...],
        kwargs: Arguments,
    ) -> None:
        self._prepared, self._local_call = prepared, local_call
        signature, op = prepared.signature, prepared.entry.op
        self._names = tuple(signature.parameters)[: len(args)]
        passed = signature.name_arguments(args, kwargs)
        # Each of these is an argument's position, or else its keyword.
        keys = dict(zip(passed, (*range(len(args)), *kwargs), strict=True))
        mutated = [name for name in passed if signature.parameters[name].mutated]
        self._mutated = [keys[name] for name in mutated if passed[name] is not None]
        self._returned_inputs = {i: keys[name] for i, name in signature.returned_inputs.items()}
        self._find_changed_arguments(passed, len(args))

        # A size that the call leaves at its default must be passed if it changes.
        sizes = {name: n for name, n in local_call.size_arguments.items() if name not in passed}
        self._function: Kernel = partial(op._op, **sizes) if sizes else op._op
        self._redispatch: Kernel | None = None
        if kernel := local_call.substitute:
            self._function = self._taking_the_ops_arguments(kernel, passed, sizes)
        elif not (sizes or self._other_positions or self._keywords or self._mutated):
            self._redispatch = op._handle.redispatch_boxed

        self._last_outputs = prepared.last_outputs
        self._has_one_return = len(signature.returns) == 1
        self._tensor_returns = [i for i, kind in enumerate(signature.returns) if kind == "tensor"]
        self._wraps_inline = "tensors" not in signature.returns and bool(self._tensor_returns)

    def _find_changed_arguments(self, passed: Arguments, positional_count: int) -> None:
        self._tensor_positions: list[tuple[int, bool]] = []  # each with whether it is a DTensor
        self._other_positions: list[tuple[int, _Localize]] = []
        self._keywords: list[tuple[str, _Localize]] = []
        for position, (name, value) in enumerate(passed.items()):
            if (localize := self._localizer(name, value)) is None:
                continue
            if position >= positional_count:
                self._keywords.append((name, localize))
            elif localize is local_of:
                self._tensor_positions.append((position, isinstance(value, DTensor)))
            else:
                self._other_positions.append((position, localize))

    def _localizer(self, name: str, value: object) -> _Localize | None:
        """Return None for an argument that is no tensor, and that the kernel gets as it is."""
        call, sizes = self._local_call.plan.call, self._local_call.size_arguments
        if name in sizes:
            return lambda value: sizes[name]
        if name not in call.signature.tensors or value is None:
            return None
        is_list = isinstance(value, list)
        if not call.is_quantised or name in self._mutated:
            return (lambda items: list(map(local_of, items))) if is_list else local_of
        if not is_list:
            return _unwrapping_in_dim_order(call.arguments[name].dim_order())
        infos = call.arguments[name]
        steps = [_unwrapping_in_dim_order(x.dim_order()) if x else local_of for x in infos]
        return lambda items: [step(item) for step, item in zip(steps, items, strict=True)]

    def _taking_the_ops_arguments(
        self, kernel: Kernel, passed: Arguments, sizes: Arguments
    ) -> Kernel:
        """Adapt a kernel, which gets the arguments that it names, to how these calls pass them."""
        call, names, parameters = self._local_call.plan.call, self._names, parameters_of(kernel)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        others = call.whole_for(kernel) | call.signature.defaults | sizes
        others = {name: value for name, value in others.items() if name not in passed}
        if not takes_all:
            others = {name: value for name, value in others.items() if name in parameters}

        takes_all_passed = takes_all or passed.keys() <= parameters.keys()
        by_position = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        if takes_all_passed and tuple(by_position[: len(names)]) == names:
            return partial(kernel, **others)
        unwanted = [] if takes_all else [name for name in passed if name not in parameters]

        def call_by_keywords(*args: object, **kwargs: object) -> object:
            arguments = others | kwargs
            arguments.update(zip(names, args))  # noqa: B905
            for name in unwanted:
                del arguments[name]
            return kernel(**arguments)

        return call_by_keywords

    def run(
        self, args: tuple[Any, ...], kwargs: Arguments, local_keys: torch.DispatchKeySet | None
    ) -> object:
        """`local_keys` is as for `handler.run`."""
        local, keywords = list(args), kwargs
        # Outside `__torch_dispatch__`, the keys above it are still on. To turn them off takes a
        # tenth of the call's time, and is needless if none of them would act on the local tensors.
        needs_keys_off = self._redispatch is None or is_any_autocast_enabled()
        for position, is_dtensor in self._tensor_positions:
            tensor = args[position]
            if is_dtensor:
                local[position] = tensor = tensor._local_tensor
            if type(tensor) is not Tensor or (is_grad_enabled() and tensor.requires_grad):
                needs_keys_off = True
        for position, localize in self._other_positions:
            local[position] = localize(args[position])
        if self._keywords:
            keywords = dict(kwargs)
            for name, localize in self._keywords:
                keywords[name] = localize(kwargs[name])

        if local_keys is None:
            result = self._function(*local, **keywords)
        elif needs_keys_off or self._redispatch is None:
            with without_keys(ABOVE_PYTHON_KEYS):
                result = self._function(*local, **keywords)
        else:
            result = self._redispatch(local_keys, *local, **keywords)

        for key in self._mutated:  # the local tensor has a version counter of its own
            value = args[key] if isinstance(key, int) else kwargs[key]
            increment_versions(value if type(value) is list else (value,))
        if self._returned_inputs:
            if self._has_one_return:
                key = self._returned_inputs[0]
                return args[key] if isinstance(key, int) else kwargs[key]
            arguments = self._prepared.signature.name_arguments(args, kwargs)
            return self._prepared.wrap_result(result, arguments)
        if not self._wraps_inline:
            return self._prepared.wrap_result(result, kwargs)
        # What `wrap_result` does for outputs that are like the last call's, inlined.
        outputs = [result] if self._has_one_return else list(result)
        for position in self._tensor_returns:
            if (tensor := outputs[position]) is None:
                continue
            shape, dtype, spec = self._last_outputs.get(position, _NO_OUTPUT)
            if tensor.shape != shape or tensor.dtype is not dtype:
                return self._prepared.wrap_result(result, kwargs)
            outputs[position] = _new(DTensor, tensor.contiguous(), spec, requires_grad=False)
        return outputs[0] if self._has_one_return else tuple(outputs)


def _unwrapping_in_dim_order(dim_order: tuple[int, ...]) -> _Localize:
    """Unwrap a quantised tensor as `LocalCall` does, and remember the strides that need no copy."""
    right_strides = None

    def unwrap(tensor: Tensor) -> Tensor:
        nonlocal right_strides
        shard = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        if shard.stride() == right_strides:
            return shard
        with without_keys(ABOVE_PYTHON_KEYS):
            ordered = in_dim_order(shard, dim_order)
        right_strides = ordered.stride()
        return ordered

    return unwrap
