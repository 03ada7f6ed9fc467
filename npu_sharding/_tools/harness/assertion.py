"""Compare a call on DTensors with the same call on whole tensors."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from ..._adapter import collectives, dtensors
from ..._adapter.internals import pytree
from ..prove import shards
from ..prove.compare import Difference, compare, is_left_out
from ..prove.simulate import Sharded, compare_shards, fresh
from ..prove.tolerance import gradient_tolerance, result_tolerance
from .modules import Modules
from .ranks import world

_GRADIENT = "the gradient of "


def distribute(tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """Place a tensor that is the same on every rank, without communicating.

    The terms of a `Partial` differ from rank to rank, so that no fault hides behind equal ones.
    """
    if len(placements) != mesh.ndim:
        raise ValueError(
            f"{len(placements)} placements were given. Give {mesh.ndim}, one for each mesh dim."
        )
    if any(
        not -tensor.ndim <= getattr(p, "dim", 0) < tensor.ndim
        for p in placements
        if hasattr(p, "dim")
    ):
        raise ValueError(f"the tensor has {tensor.ndim} dims, so it cannot be {placements}.")
    placement_infos = tuple(
        dtensors.to_placement_info(placement, tensor.ndim) for placement in placements
    )
    whole, rank = tensor.detach().to(mesh.device_type), mesh.get_coordinate()
    with torch.device("cpu"):  # the generator's, whatever the default is
        parts = shards.scatter(
            whole, placement_infos, tuple(mesh.shape), torch.Generator().manual_seed(0)
        )
    local = whole.new_empty(0) if rank is None else parts[tuple(rank)].contiguous().clone()
    spec = dtensors.make_dtensor_spec(mesh, placement_infos, tensor.shape, tensor.dtype)
    return dtensors.wrap(local, spec).requires_grad_(tensor.requires_grad)  # type: ignore[return-value]


def assert_matches_whole(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Assert that `op` gives on these DTensors what it gives on the whole tensors.

    It compares every replica of every output, the local shapes, the inputs after the call, and
    the gradient of each input that requires one. `op` may be any function, a module, or a method
    of one. The parameters and buffers of that module, and of any module among the arguments, count
    as inputs. If it fails on one rank, every rank raises `AssertionError` with that rank's message.
    Returns the sharded result.
    """
    modules = Modules(op, pytree.tree_leaves((args, kwargs)))
    call = args, kwargs, modules.tensors()
    meshes = [t.device_mesh for t in pytree.tree_leaves(call) if isinstance(t, DTensor)]
    if not meshes:
        raise ValueError("no argument is a DTensor, so there is nothing to compare. Pass some.")
    mesh = meshes[0]
    if mesh.get_coordinate() is None:
        return None
    failure = None
    try:
        result, found = _run(op, modules, call)
    except Exception:
        failure = traceback.format_exc()
    if failure := world.first_failure(mesh.mesh.flatten().tolist(), failure):
        raise AssertionError(failure)
    given, found = _gather_shards(call, found, mesh)
    wholes = pytree.tree_map(partial(_whole, mesh), call, given)
    with modules.without_dtensor_hooks():
        expected = _run(op, modules, wholes)[1]
    if problems := list(_problems(found, expected, mesh, _inputs(wholes))):
        placed = [str(t.placements) for t in pytree.tree_leaves(call) if isinstance(t, DTensor)]
        raise AssertionError("\n".join([f"{op} on {', '.join(placed)}:", *problems]))
    return result


class _AllShards:
    """Keeps a `Sharded`, which is a tuple, in one piece inside a pytree."""

    def __init__(self, sharded: Sharded) -> None:
        self.sharded = sharded


def _named(prefix: str, tree: Any) -> dict[str, Any]:
    return {
        prefix + pytree.keystr(path): value
        for path, value in pytree.tree_flatten_with_path(tree)[0]
    }


def _inputs(call: Any) -> dict[str, Tensor]:
    named = _named("args", call[0]) | _named("kwargs", call[1]) | call[2]
    return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def _run(op: Callable[..., Any], modules: Modules, call: Any) -> tuple[Any, dict[str, Any]]:
    """Run both passes on copies. A checkpoint reads the parameters again in the backward pass."""
    leaves = pytree.tree_map_only(Tensor, _copy, call)
    return modules.run_with(leaves[2], partial(_both_passes, op, leaves))


def _both_passes(op: Callable[..., Any], leaves: Any) -> tuple[Any, dict[str, Any]]:
    args, kwargs, _ = leaves
    result = op(*args, **kwargs)
    found = _named("output", result)
    inputs = _inputs(leaves)
    outputs = {
        n: v for n, v in enumerate(found.values()) if isinstance(v, Tensor) and v.requires_grad
    }
    wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    if outputs and wanted:
        weights = [_random_grad_output(output, seed) for seed, output in outputs.items()]
        grads = torch.autograd.grad(
            list(outputs.values()), list(wanted.values()), weights, allow_unused=True
        )
        found |= {_GRADIENT + name: grad for name, grad in zip(wanted, grads, strict=True)}
    return result, found | {f"{name} after the call": tensor for name, tensor in inputs.items()}


def _copy(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return fresh(tensor)
    copy = dtensors.wrap(
        dtensors.local_of(tensor).detach().clone(), dtensors.dtensor_spec_of(tensor)
    )
    return copy.requires_grad_(tensor.requires_grad)


def _random_grad_output(output: Tensor, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    whole = torch.randn(output.shape, generator=generator, device="cpu").to(output.dtype)
    if not isinstance(output, DTensor):
        return whole.to(output.device)
    placement_infos = dtensors.placement_infos_of(dtensors.dtensor_spec_of(output))
    placements = [
        Replicate() if p.kind == "P" else dtensors.to_placement(p) for p in placement_infos
    ]
    return distribute(whole, output.device_mesh, placements)


def _gather_shards(call: Any, found: dict[str, Any], mesh: DeviceMesh) -> Any:
    """Replace each DTensor by the local tensors of all ranks."""
    tensors = [t for t in pytree.tree_leaves((call, found)) if isinstance(t, DTensor)]
    packed = [_pack(collectives.wait(dtensors.local_of(t))) for t in tensors]
    names = [name for name, value in found.items() if isinstance(value, DTensor)]
    every_names, every_packed = zip(
        *collectives.all_gather_object((names, packed), mesh), strict=True
    )
    if odd := {n for own in every_names for n in own if any(n not in o for o in every_names)}:
        raise AssertionError(f"{', '.join(sorted(odd))}: a DTensor on some ranks, but not on all")
    columns = zip(*every_packed, strict=True)
    ranks = shards.ranks_of(tuple(mesh.shape))

    def box(tensor: DTensor) -> _AllShards:
        placement_infos = dtensors.placement_infos_of(dtensors.dtensor_spec_of(tensor))
        parts = {rank: _unpack(*part) for rank, part in zip(ranks, next(columns), strict=True)}
        return _AllShards(Sharded(parts, placement_infos, tuple(tensor.shape)))

    return pytree.tree_map_only(DTensor, box, (call, found))


def _pack(tensor: Tensor) -> tuple[bytearray, torch.dtype, tuple[int, ...]]:
    """Pickling a tensor goes through `torch.save`, which costs more than all the rest."""
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return bytearray(flat.view(torch.uint8).numpy().data), tensor.dtype, tuple(tensor.shape)


def _unpack(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)


def _whole(mesh: DeviceMesh, original: Any, given: Any) -> Any:
    if not isinstance(given, _AllShards):
        return original
    parts, placement_infos, shape = given.sharded
    whole = next(shards.assemble(parts, placement_infos, tuple(mesh.shape), shape))
    return whole.to(original.device).clone().requires_grad_(original.requires_grad)


def _problems(
    found: dict[str, Any], expected: dict[str, Any], mesh: DeviceMesh, inputs: dict[str, Tensor]
) -> Iterator[str]:
    for name in dict.fromkeys([*expected, *found]):
        value, wanted = found.get(name), expected.get(name)
        is_gradient = name.startswith(_GRADIENT)
        if is_gradient:
            rtol = gradient_tolerance(wanted, inputs.values(), expected.values())
        else:
            rtol = result_tolerance(wanted, inputs.values())
        before = inputs.get(name.removesuffix(" after the call"))
        judge = partial(compare, expected=wanted, rtol=rtol, before=before)
        if isinstance(value, _AllShards):
            difference = compare_shards(
                value.sharded, tuple(mesh.shape), _skipping_identical(judge, wanted)
            )
            value = next(iter(value.sharded.parts.values()))
        else:
            difference = judge(value)
        if not difference.ok and (is_gradient or not is_left_out(value, wanted)):
            yield f"  {name}: {difference}"


def _skipping_identical(judge: Callable[..., Difference], wanted: Any) -> Callable[..., Difference]:
    """Most replicas equal the expected tensor, or one that has passed, in every bit."""
    passed = [wanted.cpu()] if isinstance(wanted, Tensor) and wanted.itemsize > 1 else []

    def verdict(actual: Tensor, **options: Any) -> Difference:
        if any(actual.dtype == known.dtype and torch.equal(actual, known) for known in passed):
            return Difference(0, 0)
        difference = judge(actual, **options)
        if difference.ok and passed:
            passed.append(actual)
        return difference

    return verdict
