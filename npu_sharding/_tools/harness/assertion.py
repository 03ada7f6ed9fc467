"""Compare a call on DTensors with the same call on whole tensors."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from ..._adapter import collectives, dtensors, internals
from ..._adapter.internals import TensorMeta, pytree
from ..._notation.signature import TensorInfo
from ..._notation.sizes import dense_strides
from ..._runtime.redistribution import in_dim_order
from ..prove import shards
from ..prove.compare import Difference, compare, is_left_out
from ..prove.simulate import Sharded, compare_shards, leaf_copy
from ..prove.tolerance import gradient_tolerance, result_tolerance
from .modules import Modules
from .ranks import world
from .whole_call import without_communication

T = TypeVar("T")

#: All that is compared of a call, by the name that a failure gives it: `output[0]`,
#: `the gradient of args[1]`, `args[0] after the call`.
_Observed = dict[str, object]
_GRADIENT_OF = "the gradient of "
_AFTER_THE_CALL = " after the call"


class _Call(NamedTuple):
    """The inputs of a call, as one pytree."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    module_tensors: dict[str, Tensor]  # the parameters and buffers

    def tensors(self) -> dict[str, Tensor]:
        """Return its tensors, by names such as `args[0]` and `module.weight`."""
        leaves = _named_leaves("args", self.args) | _named_leaves("kwargs", self.kwargs)
        leaves.update(self.module_tensors)
        return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor)}


@dataclass
class _AllShards:
    """The local tensors of all ranks, in a DTensor's stead.

    `Sharded` is a tuple, which pytree would take apart. This wrapper is a leaf.
    """

    sharded: Sharded


class _TensorBytes(NamedTuple):
    """A tensor to send to other ranks. Pickling a real one calls `torch.save`, which is slow."""

    data: bytearray
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> _TensorBytes:
        flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return cls(
            bytearray(flat.view(torch.uint8).numpy().data), tensor.dtype, tuple(tensor.shape)
        )

    def to_tensor(self) -> Tensor:
        if not self.data:  # `frombuffer` refuses an empty buffer
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return torch.frombuffer(self.data, dtype=self.dtype).view(self.shape)


def distribute(tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """Make a DTensor of a tensor that is the same on every rank, without communicating.

    For `Partial`, each rank gets a different term, since equal terms can hide a fault.

    Args:
        tensor: The whole tensor. It is copied to the mesh's device. If it is transposed, so are
            the DTensor and each local tensor.
        mesh: The mesh to place it on.
        placements: One placement for each mesh dim.

    Returns:
        A leaf DTensor, which requires a gradient if `tensor` does.

    Raises:
        ValueError: If the number of placements is wrong, or one shards a dim that `tensor` lacks.
    """
    if len(placements) != mesh.ndim:
        raise ValueError(
            f"{len(placements)} placements were given. Give {mesh.ndim}, one for each mesh dim."
        )
    for placement in placements:
        if hasattr(placement, "dim") and not -tensor.ndim <= placement.dim < tensor.ndim:
            raise ValueError(f"the tensor has {tensor.ndim} dims, so it cannot be {placements}.")
    infos = tuple(dtensors.to_placement_info(placement, tensor.ndim) for placement in placements)
    whole = tensor.detach().to(mesh.device_type)
    with torch.device("cpu"):  # the generator is the CPU's, whatever the test's default device is
        local_tensors = shards.scatter(
            whole, infos, tuple(mesh.shape), torch.Generator().manual_seed(0)
        )
    dim_order = TensorInfo.of(tensor).dim_order()
    coordinate = mesh.get_coordinate()
    if coordinate is None:  # this rank is not in the mesh
        local = whole.new_empty(0)
    else:
        local = in_dim_order(local_tensors[tuple(coordinate)], dim_order).clone()
    dtensor_spec = dtensors.make_dtensor_spec(mesh, infos, tensor.shape, tensor.dtype)
    strides = dense_strides(tensor.shape, dim_order)
    dtensor_spec.tensor_meta = TensorMeta(tensor.shape, strides, tensor.dtype)
    result = dtensors.wrap(local, dtensor_spec)
    result.requires_grad_(tensor.requires_grad)
    return result


def assert_matches_whole(op: Callable[..., T], /, *args: object, **kwargs: object) -> T | None:
    """Assert that `op` gives on these DTensors what it gives on the whole tensors.

    It compares every replica of every output, the local shapes, the inputs after the call, and
    the gradient of each input that requires one. The tolerances follow the dtype. Both calls run
    on copies, so the arguments stay as they are. In the whole call, a kernel that communicates has
    one rank. Every rank of the mesh must call it.

    Args:
        op: A function, a module, or a method of one. The parameters and buffers of that module,
            and of any module among the arguments, count as inputs.
        *args: The positional arguments for `op`.
        **kwargs: The keyword arguments for `op`.

    Returns:
        What `op` returned for the DTensors. On a rank outside their mesh, None.

    Raises:
        AssertionError: On every rank, if anything differs, or if `op` raises on the DTensors on
            any rank. The message is then that of the rank that raised first.
        ValueError: If no input is a DTensor, or a module is under `fully_shard`.
    """
    modules = Modules(op, pytree.tree_leaves((args, kwargs)))
    call = _Call(args, kwargs, modules.tensors())
    sharded_inputs = _dtensors_in(call)
    if not sharded_inputs:
        raise ValueError("no argument is a DTensor, so there is nothing to compare. Pass some.")
    mesh = sharded_inputs[0].device_mesh
    if mesh.get_coordinate() is None:
        return None

    own_failure = None
    try:
        result, actual = _run_on_copies(op, modules, call)
    except Exception:
        own_failure = traceback.format_exc()
    failure = world.first_failure(mesh.mesh.flatten().tolist(), own_failure)
    if failure:
        raise AssertionError(failure)

    gathered_call, actual = _gather_shards(call, actual, mesh)
    whole_call = pytree.tree_map(partial(_whole_input, mesh), call, gathered_call)
    with modules.without_dtensor_hooks(), without_communication(mesh.device_type):
        _, expected = _run_on_copies(op, modules, whole_call)
    problems = list(_problems(actual, expected, mesh, whole_call.tensors()))
    if problems:
        placements = ", ".join(str(tensor.placements) for tensor in sharded_inputs)
        raise AssertionError("\n".join([f"{op} on {placements}:", *problems]))
    return result


def _named_leaves(prefix: str, tree: object) -> dict[str, object]:
    """Return the leaves of a pytree, by names such as `prefix[0]['key']`."""
    paths_and_leaves, _ = pytree.tree_flatten_with_path(tree)
    return {prefix + pytree.keystr(path): leaf for path, leaf in paths_and_leaves}


def _dtensors_in(tree: object) -> list[DTensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, DTensor)]


def _run_on_copies(op: Callable[..., T], modules: Modules, call: _Call) -> tuple[T, _Observed]:
    """Run the forward and the backward pass. Return the op's result, and all that is compared."""
    copies = pytree.tree_map_only(Tensor, _leaf_copy, call)
    # The modules hold the copies during both passes: activation checkpointing reads the parameters
    # again in the backward pass.
    return modules.run_with(copies.module_tensors, partial(_forward_and_backward, op, copies))


def _forward_and_backward(op: Callable[..., T], call: _Call) -> tuple[T, _Observed]:
    result = op(*call.args, **call.kwargs)
    observed = _named_leaves("output", result)
    inputs = call.tensors()

    outputs_by_position = {
        position: output
        for position, output in enumerate(observed.values())
        if isinstance(output, Tensor) and output.requires_grad
    }
    needs_grad = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    if outputs_by_position and needs_grad:
        grad_outputs = [
            _random_grad_output(output, seed=position)
            for position, output in outputs_by_position.items()
        ]
        grads = torch.autograd.grad(
            list(outputs_by_position.values()),
            list(needs_grad.values()),
            grad_outputs,
            allow_unused=True,
        )
        for name, grad in zip(needs_grad, grads, strict=True):
            observed[_GRADIENT_OF + name] = grad

    for name, tensor in inputs.items():
        observed[name + _AFTER_THE_CALL] = tensor
    return result, observed


def _leaf_copy(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return leaf_copy(tensor)
    local = dtensors.local_of(tensor).detach().clone()
    copy = dtensors.wrap(local, dtensors.dtensor_spec_of(tensor))
    return copy.requires_grad_(tensor.requires_grad)


def _random_grad_output(output: Tensor, seed: int) -> Tensor:
    """Return a gradient for an output. A seed gives the same values for a DTensor as for whole."""
    generator = torch.Generator().manual_seed(seed)
    whole = torch.randn(output.shape, generator=generator, device="cpu").to(output.dtype)
    if not isinstance(output, DTensor):
        return whole.to(output.device)
    infos = dtensors.placement_infos_of(dtensors.dtensor_spec_of(output))
    # The gradient of a `Partial` output is replicated.
    placements = [
        Replicate() if info.kind == "P" else dtensors.to_placement(info) for info in infos
    ]
    return distribute(whole, output.device_mesh, placements)


def _gather_shards(call: _Call, observed: _Observed, mesh: DeviceMesh) -> tuple[_Call, _Observed]:
    """Replace each DTensor by an `_AllShards`. All of them travel in one `all_gather_object`."""
    own_names = [name for name, value in observed.items() if isinstance(value, DTensor)]
    own_locals = [
        _TensorBytes.of(internals.wait(dtensors.local_of(tensor)))
        for tensor in _dtensors_in((call, observed))
    ]
    gathered = collectives.all_gather_object((own_names, own_locals), mesh)

    names_by_rank = [set(names) for names, _ in gathered]
    not_on_all_ranks = set.union(*names_by_rank) - set.intersection(*names_by_rank)
    if not_on_all_ranks:
        listed = ", ".join(sorted(not_on_all_ranks))
        raise AssertionError(f"{listed}: a DTensor on some ranks, but not on all")

    # For each DTensor in turn, this yields the local tensors of all ranks. `tree_map_only` visits
    # the DTensors in the same order.
    locals_by_tensor = zip(*(local_tensors for _, local_tensors in gathered), strict=True)
    coordinates = shards.coordinates_of(tuple(mesh.shape))

    def all_shards(tensor: DTensor) -> _AllShards:
        local_tensors = {
            coordinate: local.to_tensor()
            for coordinate, local in zip(coordinates, next(locals_by_tensor), strict=True)
        }
        infos = dtensors.placement_infos_of(dtensors.dtensor_spec_of(tensor))
        return _AllShards(Sharded(local_tensors, infos, tuple(tensor.shape)))

    return pytree.tree_map_only(DTensor, all_shards, (call, observed))


def _whole_input(mesh: DeviceMesh, original: object, gathered: object) -> object:
    """Return the whole tensor for an input that is a DTensor, and any other input as it is."""
    if not isinstance(original, DTensor) or not isinstance(gathered, _AllShards):
        return original
    local_tensors, infos, shape = gathered.sharded
    first_replica = next(shards.assemble(local_tensors, infos, tuple(mesh.shape), shape))
    whole = in_dim_order(first_replica.to(original.device), TensorInfo.of(original).dim_order())
    return whole.clone().requires_grad_(original.requires_grad)


def _problems(
    actual: _Observed, expected: _Observed, mesh: DeviceMesh, inputs: dict[str, Tensor]
) -> Iterator[str]:
    """Yield a line for each output, gradient or input that is not as expected."""
    for name in expected | actual:
        value, expected_value = actual.get(name), expected.get(name)
        is_gradient = name.startswith(_GRADIENT_OF)
        if is_gradient:
            rtol = gradient_tolerance(expected_value, inputs.values(), expected.values())
        else:
            rtol = result_tolerance(expected_value, inputs.values())
        before = inputs.get(name.removesuffix(_AFTER_THE_CALL))
        compare_value = partial(compare, expected=expected_value, rtol=rtol, before=before)
        if isinstance(value, _AllShards):
            compare_replica = _skipping_identical(compare_value, expected_value)
            difference = compare_shards(value.sharded, tuple(mesh.shape), compare_replica)
            value = next(iter(value.sharded.local_tensors.values()))
        else:
            difference = compare_value(value)
        # An output may be None on one side and a placeholder on the other. A gradient may not.
        is_placeholder = not is_gradient and is_left_out(value, expected_value)
        if not difference.ok and not is_placeholder:
            yield f"  {name}: {difference}"


def _skipping_identical(
    compare_value: Callable[..., Difference], expected: object
) -> Callable[..., Difference]:
    """Wrap a comparison, to skip a replica that equals `expected` or a replica that has passed.

    Most replicas do, and `torch.equal` takes far less time than the comparison.
    """
    if not isinstance(expected, Tensor) or expected.itemsize == 1:
        return compare_value
    known_good = [expected.cpu()]

    def compare_replica(replica: Tensor, terms: Tensor | None = None) -> Difference:
        if any(replica.dtype == good.dtype and torch.equal(replica, good) for good in known_good):
            return Difference(0, 0)
        difference = compare_value(replica, terms=terms)
        if difference.ok:
            known_good.append(replica)
        return difference

    return compare_replica
