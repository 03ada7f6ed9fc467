"""Run an op on `npu` tensors by its CPU kernel, on the same memory.

Every op on the device passes through here, so whatever follows from its schema is worked out once.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._adapter import ops
from ..._adapter.internals import without_autocast
from . import internals, memory, random, storage_ops
from .internals import is_any_autocast_enabled
from .memory import Device, devices, on_host, on_host_with_flags

#: A positional argument's index, or a keyword-only one's name.
ArgumentKey = int | str
#: A call's arguments, both by position and by name.
Values = dict[ArgumentKey, Any]

#: The tensors that may be on the CPU beside `npu` tensors, besides those with no dims.
_CPU_ARGUMENTS = {
    "aten::index": ("indices",),
    "aten::index_put": ("indices",),
    "aten::index_put_": ("indices",),
    "aten::_index_put_impl_": ("indices",),
    "aten::_pack_padded_sequence": ("lengths",),
    "aten::_ctc_loss": ("input_lengths", "target_lengths"),
    "aten::_ctc_loss_backward": ("input_lengths", "target_lengths"),
    "aten::_foreach_addcdiv": ("scalars",),
    "aten::_foreach_addcdiv_": ("scalars",),
    "aten::_foreach_addcmul": ("scalars",),
    "aten::_foreach_addcmul_": ("scalars",),
    "aten::_foreach_copy_": ("self", "src"),
    "aten::copy_": ("self", "src"),
}
_CPU = torch.device("cpu")
#: The results that are on the CPU, by their position.
_CPU_RESULTS = {"aten::_pack_padded_sequence": (1,)}


class HostKernel:
    """The `npu` kernel of one op.

    Args:
        op: the op.
        run: what to call on the CPU tensors, in place of the op.
        cpu_arguments: more tensors that may be on the CPU.
        cpu_results: more results that stay on the CPU, by their position.
        keeps_requires_grad: whether the CPU tensors require a gradient where the `npu` ones do.
    """

    def __init__(
        self,
        op: ops.Op,
        run: Callable[..., Any] | None = None,
        cpu_arguments: Collection[str] = (),
        cpu_results: Collection[int] = (),
        keeps_requires_grad: bool = False,
    ) -> None:
        signature = ops.signature_of(op)
        self.name = op.name()
        self.run = run or op._op
        packet = self.name.partition(".")[0]
        keys: dict[str, ArgumentKey] = {
            name: name if parameter.keyword_only else position
            for position, (name, parameter) in enumerate(signature.parameters.items())
        }
        self.names = {key: name for name, key in keys.items()}
        self.tensors = [keys[name] for name in signature.tensors]
        self.written = [keys[name] for name, p in signature.parameters.items() if p.mutated]
        self.returned = {i: keys[name] for i, name in signature.returned_inputs.items()}
        self.has_one_result = len(signature.returns) == 1
        self.cpu_results = (*cpu_results, *_CPU_RESULTS.get(packet, ()))
        self.device_key = keys.get("device")
        self.generator_key = keys.get("generator")
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags or "generator" in keys

        on_cpu = [*cpu_arguments, *_CPU_ARGUMENTS.get(packet, ())]
        self.may_be_on_cpu = [keys[name] for name in on_cpu if name in keys]
        if self.device_key is not None:  # `torch.ones_like(cpu_tensor, device="npu")`
            self.may_be_on_cpu = self.tensors
        self.may_be_cpu_scalars = [
            keys[name]
            for name in signature.tensors
            if not signature.parameters[name].mutated
            and (
                signature.parameters[name].kind == "tensor" or packet.startswith("aten::_foreach_")
            )
        ]
        self.takes_numbers = internals.takes_numbers_as_tensors(packet.partition("::")[2])
        # The dispatcher resolves a lazy conjugate or negative for all ops but a few.
        self.on_host: Callable[[Tensor], Tensor] = on_host
        if keeps_requires_grad:
            self.on_host = _on_host_with_requires_grad
        elif ops.has_kernel(op, "Conjugate") or ops.has_kernel(op, "Negative"):
            self.on_host = on_host_with_flags
        # These count their own changes to their inputs, which here would be the CPU tensors.
        self.increments_versions = packet.startswith("aten::_foreach_") and bool(self.written)

        self.is_simple = (
            all(type(key) is int for key in self.tensors)
            and signature.returns == ("tensor",)
            and not (self.is_random or self.cpu_results or type(self.device_key) is int)
            and (not self.written or (self.written == [0] and self.returned == {0: 0}))
        )
        positional = [p for p in signature.parameters.values() if not p.keyword_only]
        self.takes_two_tensors = [(p.kind, p.required) for p in positional] == [
            ("tensor", True)
        ] * 2 and self.device_key is None

    def function(self) -> Callable[..., object]:
        """Return the kernel: `general`, behind a faster way for the most common calls."""
        if not self.is_simple:
            return self.general
        run, general, to_host = self.run, self.general, self.on_host
        is_in_place, takes_numbers = bool(self.written), self.takes_numbers
        positions = [int(key) for key in self.tensors]

        def kernel(*args: Any, **kwargs: Any) -> object:
            device = None
            host_args = list(args)
            for position in positions:
                if position >= len(args):  # it has its default
                    break
                value = args[position]
                if isinstance(value, Tensor):
                    found = devices.get(value.device)
                    if found is None or (found is not device and device is not None):
                        return general(*args, **kwargs)
                    device = found
                    host_args[position] = to_host(value)
                elif type(value) is list:
                    found = _device_of_all(value)
                    if found is None or (found is not device and device is not None):
                        return general(*args, **kwargs)
                    device = found
                    host_args[position] = [to_host(tensor) for tensor in value]
                elif value is not None and not takes_numbers:
                    return general(*args, **kwargs)
            if "device" in kwargs:  # a factory or a cast says where its result goes
                device = None if kwargs.get("pin_memory") else devices.get(kwargs["device"])
            if device is None or is_any_autocast_enabled():
                return general(*args, **kwargs)
            if "device" in kwargs:
                kwargs["device"] = _CPU
            result = run(*host_args, **kwargs)
            if is_in_place:
                return args[0]
            return None if result is None else device.adopt(result)

        return self._for_two_tensors(kernel) if self.takes_two_tensors else kernel

    def _for_two_tensors(self, otherwise: Callable[..., object]) -> Callable[..., object]:
        """Return a kernel without a loop. These ops are the most common, and among the quickest."""
        run, to_host, is_in_place = self.run, self.on_host, bool(self.written)

        def kernel(first: Tensor, second: Tensor, /, **kwargs: object) -> object:
            if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
                return otherwise(first, second, **kwargs)
            place = first.device
            device = devices.get(place)
            if device is None or second.device != place or is_any_autocast_enabled():
                return otherwise(first, second, **kwargs)
            result = run(to_host(first), to_host(second), **kwargs)
            if is_in_place:
                return first
            return None if result is None else device.adopt(result)

        return kernel

    def general(self, *args: object, **kwargs: object) -> object:
        values: Values = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        device, host = self._move_to_host(values)
        if self.device_key is not None:
            device = self._take_device_argument(host, device)
        try:
            result = self._run(host, device)
        except RuntimeError as error:
            if not (self.written and "not resizable" in str(error)):
                raise
            # The kernel enlarges an argument, such as `out=`. Only CPU memory of its own allows it.
            device, host = self._move_to_host(values)
            for key in self.written:
                host[key] = _each(Tensor.clone, host.get(key))
            result = self._run(host, device)
        for key in self.written:
            self._follow_changes(values.get(key), host.get(key))
        return self._move_to_device(result, values, device)

    def _move_to_host(self, values: Values) -> tuple[Device | None, Values]:
        """Return the device that the call's tensors are on, and the call on the CPU."""
        found: Device | None = None
        elsewhere: list[tuple[ArgumentKey, Tensor]] = []

        def move(key: ArgumentKey, tensor: Tensor) -> Tensor:
            nonlocal found
            device = devices.get(tensor.device)
            if device is None or (found is not None and device is not found):
                elsewhere.append((key, tensor))
            if device is None:
                return tensor
            found = found or device
            return self.on_host(tensor)

        host = dict(values)
        for key in self.tensors:
            value = values.get(key)
            if isinstance(value, (int, float, complex)):
                if not self.takes_numbers:
                    host[key] = self._number_as_tensor(value, values)
            elif value is not None:
                host[key] = _each(partial(move, key), value)
        for key, tensor in elsewhere:
            self._require_allowed(key, tensor, found)
        return found, host

    def _require_allowed(self, key: ArgumentKey, tensor: Tensor, device: Device | None) -> None:
        """Raise for a tensor that is not on the call's device, unless a chip takes it."""
        if key in self.may_be_on_cpu and (tensor.is_cpu or tensor.device in devices):
            return
        if tensor.is_cpu and tensor.ndim == 0 and key in self.may_be_cpu_scalars:
            return
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{device.device if device else 'npu'} and {tensor.device}! {self.name} got "
            f"'{self.names[key]}' on {tensor.device}. Move it with .to()."
        )

    def _number_as_tensor(self, number: complex, values: Values) -> Tensor:
        """torch hands a Python kernel a number where its C++ code had wrapped one in a tensor."""
        others = [value for value in values.values() if isinstance(value, Tensor)]
        dtype = torch.result_type(others[0], number) if others else None
        return torch.tensor(number, dtype=dtype, device="cpu")

    def _take_device_argument(self, host: Values, device: Device | None) -> Device | None:
        """Return the device for the results, or None for another kind, and ask for the CPU."""
        assert self.device_key is not None
        asked = host.get(self.device_key)
        if asked is not None and asked.type != "npu":
            return None
        if host.get("pin_memory"):
            raise RuntimeError("Only dense CPU tensors can be pinned. Drop pin_memory=True.")
        host[self.device_key] = _CPU
        return device if asked is None else memory.device_of(asked)

    def _run(self, host: Values, device: Device | None) -> object:
        if is_any_autocast_enabled():  # the CPU's autocast must not reach `npu` tensors
            with without_autocast():
                return self._run(host, device)
        if not self.is_random or device is None:
            return self._call(host)
        generator = random.generator_for_op(host.get(self.generator_key or ""), device)
        if type(self.generator_key) is str or self.generator_key in host:
            return self._call(host | {self.generator_key: generator})
        return random.with_default_generator(generator, partial(self._call, host))

    def _call(self, host: Values) -> object:
        args = [value for key, value in host.items() if type(key) is int]
        kwargs = {key: value for key, value in host.items() if type(key) is str}
        return self.run(*args, **kwargs)

    def _follow_changes(self, value: Any, host: Any) -> None:
        """Give a written argument the shape and the values that the kernel left in `host`."""
        if isinstance(value, list):
            for item, host_item in zip(value, host, strict=True):
                self._follow_changes(item, host_item)
            if self.increments_versions:
                internals.increment_versions(value)
        elif value is not None and value is not host:
            if value.shape != host.shape or value.data_ptr() != host.data_ptr():
                storage_ops.take_shape_and_values(value, host)
            elif host.is_conj():  # some solvers leave a lazy conjugate
                internals.set_conj(value, True)

    def _move_to_device(self, result: Any, values: Values, device: Device | None) -> object:
        if result is None:
            return None
        results = [result] if self.has_one_result else list(result)
        for position, value in enumerate(results):
            if position in self.returned:
                results[position] = values[self.returned[position]]
            elif device is not None and position not in self.cpu_results:
                results[position] = _each(device.adopt, value)
        return results[0] if self.has_one_result else tuple(results)


def _device_of_all(tensors: list[Tensor | None]) -> Device | None:
    """Return the `npu` device that all are on, if there is one."""
    found = {None if tensor is None else devices.get(tensor.device) for tensor in tensors}
    return found.pop() if len(found) == 1 else None


def _on_host_with_requires_grad(tensor: Tensor) -> Tensor:
    return on_host(tensor).requires_grad_(tensor.requires_grad)


def _each(function: Callable[[Tensor], Tensor], value: object) -> object:
    """Apply a function to a tensor, or to each tensor in a list."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return [function(item) if isinstance(item, Tensor) else item for item in value]
    return value
