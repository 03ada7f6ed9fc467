"""The fast path, for the commonest plan: unwrap, call the op or its `kernel=`, and wrap.

Its host time counts in each call. Whatever follows from the plan is worked out once, and a call
visits only the arguments that change.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled
from torch.distributed.tensor import DTensor

from .._errors import SpecError
from .._notation.form import Kernel
from .._notation.signature import Arguments, get_item, parameters_of, passes_on_the_call
from .._notation.sizes import dense_strides
from .._runtime.local_call import LocalCall
from .._runtime.redistribution import in_dim_order
from .dtensors import local_of
from .internals import (
    ABOVE_PYTHON_KEYS,
    increment_versions,
    is_any_autocast_enabled,
    new_dtensor,
    without_keys,
)

if TYPE_CHECKING:
    from .prepared import PreparedCall

_NO_OUTPUT: Any = None, None, None
#: Unused guards that turn off the keys above `__torch_dispatch__`. Reusing one halves its cost. A
#: call takes its guard off the list, so that a nested call or another thread gets another.
_spare_guards: list[AbstractContextManager[None]] = []


@dataclass(slots=True)
class _Layout:
    """How a shard of a quantised call must lie in memory: as its whole tensor does."""

    dim_order: tuple[int, ...]
    strides: tuple[int, ...]
    means_contiguous: bool  # whether `is_contiguous`, which is faster, tells the same as `strides`

    def apply(self, shard: Tensor) -> Tensor:
        with without_keys(ABOVE_PYTHON_KEYS):
            return in_dim_order(shard, self.dim_order)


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
        self._returned_inputs = [keys[name] for name in signature.returned_inputs.values()]

        #: For each tensor that is in no list: its key, whether it is a DTensor, and its layout.
        self._tensors: list[tuple[Any, bool, _Layout | None]] = []
        self._lists: list[tuple[Any, list[_Layout | None]]] = []
        for name in signature.tensors:
            if isinstance(value := passed.get(name), list):
                layouts = [self._layout(name, index, item) for index, item in enumerate(value)]
                self._lists.append((keys[name], layouts))
            elif value is not None:
                layout = self._layout(name, None, value)
                self._tensors.append((keys[name], isinstance(value, DTensor), layout))
        # A size that the call leaves at its default must be passed too, if it changes.
        self._sizes = [(keys.get(name, name), n) for name, n in local_call.size_arguments.items()]
        self._has_lists_or_sizes = bool(self._lists or self._sizes)

        self._function: Kernel = op._op
        self._redispatch: Kernel | None = None
        if kernel := local_call.substitute:
            names = {*passed, *local_call.size_arguments}
            self._function = self._taking_the_ops_arguments(kernel, names)
        elif not self._lists:
            self._redispatch = op._handle.redispatch_boxed

        self._last_outputs = prepared.last_outputs
        self._has_one_return = len(signature.returns) == 1
        self._tensor_returns = [i for i, kind in enumerate(signature.returns) if kind == "tensor"]
        self._wraps_inline = "tensors" not in signature.returns and bool(self._tensor_returns)

    def _layout(self, name: str, index: int | None, tensor: Tensor | None) -> _Layout | None:
        """Return None if the kernel may get this shard with any strides."""
        call = self._local_call.plan.call
        if tensor is None or not call.is_quantised or call.signature.parameters[name].mutated:
            return None
        dim_order = get_item(call.arguments, name, index).dim_order()
        shape = local_of(tensor).shape
        means_contiguous = dim_order == tuple(range(len(shape))) and all(n > 1 for n in shape)
        return _Layout(dim_order, dense_strides(shape, dim_order), means_contiguous)

    def _taking_the_ops_arguments(self, kernel: Kernel, passed: set[str]) -> Kernel:
        """Adapt a kernel, which gets the arguments that it names, to how these calls pass them."""
        call, names, parameters = self._local_call.plan.call, self._names, parameters_of(kernel)
        if passes_on_the_call(kernel):
            return partial(kernel, **call.whole_for(kernel))
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        others = call.whole_for(kernel) | call.signature.defaults
        # The kernel needs no argument for which it has the same default.
        has_default = {x for x, p in parameters.items() if x in others and p.default is others[x]}
        others = {name: value for name, value in others.items() if name not in passed | has_default}
        if not takes_all:
            others = {name: value for name, value in others.items() if name in parameters}

        takes_all_passed = takes_all or passed <= parameters.keys()
        by_position = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        if takes_all_passed and tuple(by_position[: len(names)]) == names:
            return partial(kernel, **others) if others else kernel
        unwanted = [] if takes_all else [name for name in passed if name not in parameters]

        def call_by_keywords(*args: object, **kwargs: object) -> object:
            arguments = others | kwargs
            arguments.update(zip(names, args))  # noqa: B905
            for name in unwanted:
                del arguments[name]
            return kernel(**arguments)

        return call_by_keywords

    def run(
        self, local_keys: torch.DispatchKeySet | None, args: tuple[Any, ...], kwargs: Arguments
    ) -> object:
        """`local_keys` is as for `handler.run`."""
        local, keywords = [*args], {**kwargs}
        # Outside `__torch_dispatch__`, the keys above it are still on. To turn them off takes a
        # tenth of the call's time, and is needless if none of them would act on the local tensors.
        needs_keys_off = self._redispatch is None or is_any_autocast_enabled()
        grad_mode = is_grad_enabled()
        for key, is_dtensor, layout in self._tensors:
            holder: Any = local if type(key) is int else keywords
            tensor = holder[key]
            if is_dtensor:
                holder[key] = tensor = tensor._local_tensor
            if type(tensor) is not Tensor or (grad_mode and tensor.requires_grad):
                needs_keys_off = True
            if layout is None or (layout.means_contiguous and tensor.is_contiguous()):
                continue
            if tensor.stride() != layout.strides:
                holder[key] = layout.apply(tensor)
        if self._has_lists_or_sizes:
            self._localize_lists_and_sizes(local, keywords)

        try:
            if local_keys is None:
                result = self._function(*local, **keywords)
            elif needs_keys_off or self._redispatch is None:
                try:
                    guard = _spare_guards.pop()
                except IndexError:
                    guard = without_keys(ABOVE_PYTHON_KEYS)
                with guard:
                    result = self._function(*local, **keywords)
                _spare_guards.append(guard)
            else:
                result = self._redispatch(local_keys, *local, **keywords)
        except (SpecError, RuntimeError):
            self._require_chunks(args, kwargs)
            raise

        for key in self._mutated:  # the local tensor has a version counter of its own
            value = args[key] if isinstance(key, int) else kwargs[key]
            increment_versions(value if type(value) is list else (value,))
        if self._returned_inputs:
            if self._has_one_return:
                key = self._returned_inputs[0]
                return args[key] if isinstance(key, int) else kwargs[key]
            return self._wrap_result(result, args, kwargs)
        if not self._wraps_inline:
            return self._wrap_result(result, args, kwargs)
        # What `wrap_result` does for outputs that are like the last call's, inlined.
        outputs = [result] if self._has_one_return else list(result)
        for position in self._tensor_returns:
            if (tensor := outputs[position]) is None:
                continue
            shape, dtype, spec = self._last_outputs.get(position, _NO_OUTPUT)
            if tensor.shape != shape or tensor.dtype is not dtype:
                return self._wrap_result(result, args, kwargs)
            outputs[position] = new_dtensor(DTensor, tensor.contiguous(), spec, False)
        return outputs[0] if self._has_one_return else tuple(outputs)

    def _wrap_result(self, result: object, args: tuple[object, ...], kwargs: Arguments) -> object:
        prepared = self._prepared
        # Only an input that the op returns is looked up by name.
        arguments = prepared.signature.name_arguments(args, kwargs) if self._returned_inputs else {}
        try:
            return prepared.wrap_result(result, arguments)
        except (SpecError, RuntimeError):
            self._require_chunks(args, kwargs)
            raise

    def _require_chunks(self, args: tuple[object, ...], kwargs: Arguments) -> None:
        """As in `handler.run`, a wrong shard is the likelier cause of an error."""
        self._prepared.require_chunks(self._prepared.signature.name_arguments(args, kwargs))

    def _localize_lists_and_sizes(self, args: Any, kwargs: Arguments) -> None:
        for key, layouts in self._lists:
            holder = args if type(key) is int else kwargs
            holder[key] = shards = list(map(local_of, holder[key]))
            for index, layout in enumerate(layouts):
                if layout and shards[index].stride() != layout.strides:
                    shards[index] = layout.apply(shards[index])
        for key, size in self._sizes:
            (args if type(key) is int else kwargs)[key] = size
