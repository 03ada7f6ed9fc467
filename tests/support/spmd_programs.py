"""Run an op on each rank's local tensors, and judge by numbers the types that the checker gave.

A type is written "R", "I", "P" or "V", or as the dim that is sharded. A tensor has one for each
mesh axis.
"""

import itertools
import math
from functools import cache

import spmd_types as spmd
import torch
import torch.distributed as dist
from spmd_types.checker import typecheck
from torch.utils._pytree import tree_leaves

from npu_sharding._adapter import communicators
from npu_sharding._notation.rules import PARTIAL, REPLICATE, PlacementInfo
from npu_sharding._notation.signature import set_items
from npu_sharding._tools.prove.communication import SimulatedCommunicator, alone
from npu_sharding._tools.prove.rank_threads import run_ranks
from npu_sharding._tools.prove.shards import ShapeMismatch, assemble, coordinates_of, scatter
from npu_sharding._tools.prove.tolerance import gradient_tolerance

#: What spmd_types says that a gradient's type is. That of a shard is a shard.
GRADIENT_TYPES = {"R": "P", "P": "R", "I": "I"}
LOCAL_TYPES = {"R": spmd.R, "I": spmd.I, "P": spmd.P, "V": spmd.V}


def axes_of(mesh):
    return [spmd.MeshAxis.of(size, math.prod(mesh[i + 1 :])) for i, size in enumerate(mesh)]


def annotate(tensor, types, axes):
    shards = [
        tuple(a for a, t in zip(axes, types, strict=True) if t == d) for d in range(tensor.ndim)
    ]
    entries = [of_dim[0] if len(of_dim) == 1 else of_dim or None for of_dim in shards]
    local = {axis: LOCAL_TYPES.get(t, spmd.V) for axis, t in zip(axes, types, strict=True)}
    spec = spmd.PartitionSpec(*entries) if any(shards) else None
    spmd.assert_type(tensor, local, partition_spec=spec)
    return tensor


def types_of(tensor, axes):
    found = {axis: spmd.get_local_type(tensor)[axis].name[0] for axis in axes}
    for dim, entry in enumerate(spmd.get_partition_spec(tensor) or ()):
        for axis in entry if isinstance(entry, tuple) else [entry] * (entry is not None):
            found[axis] = dim
    return tuple(found[axis] for axis in axes)


def placements_of(types):
    named = {"R": REPLICATE, "I": REPLICATE, "P": PARTIAL}
    return [named.get(t) or PlacementInfo("S", t) for t in types]


def gradient_types(types):
    return [GRADIENT_TYPES.get(t, t) for t in types]


def local_tensors(tensor, types, mesh):
    return scatter(tensor.detach(), placements_of(types), mesh, torch.Generator().manual_seed(0))


def copy_of(tensor, like):
    """Keep the order of the dims in memory, which a quantised matmul reads."""
    order = sorted(range(like.ndim), key=lambda dim: -like.stride(dim))
    copy = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor.detach())
    return copy.requires_grad_(like.requires_grad)


@cache
def group_of_first(ranks, world):
    return dist.new_group(list(range(ranks)))


class Program:
    """One sample call of an op, made by each rank of a mesh on inputs of the given types."""

    def __init__(self, entry, sample, mesh, types, sizes):
        self.entry, self.sample, self.mesh, self.types = entry, sample, mesh, types
        self.signature, self.axes = entry.spec.signature, axes_of(mesh)
        self.tensors = self.signature.each_tensor(sample)
        self.scalars = dict(sizes)
        if entry.spec.communicates:  # over the last axis
            self.scalars["hcom"] = group_of_first(mesh[-1], dist.group.WORLD).group_name

    def _run(self, inputs, scalars):
        """Return the outputs, and the inputs that the op writes to."""
        arguments = self.sample | scalars
        pairs = list(zip(self.tensors, inputs, strict=True))
        set_items(arguments, [(name, index, x) for (name, index, _), x in pairs])
        results = [y for y in tree_leaves(self.entry.op(**arguments)) if torch.is_tensor(y)]
        return results + [x for (name, _, _), x in pairs if self.signature.parameters[name].mutated]

    def _on_ranks(self, work):
        if not self.entry.spec.communicates:
            return {coordinate: work(coordinate) for coordinate in coordinates_of(self.mesh)}
        results = {}

        def in_thread(rank):
            with communicators.replaced(SimulatedCommunicator(rank, [len(self.mesh) - 1])):
                results[rank.coordinate] = work(rank.coordinate)

        run_ranks(self.mesh, in_thread, torch.device("cpu"))
        return results

    def output_types(self, local_mode=False):
        """Ask the checker about the first rank's call. It raises if it does not accept it."""
        inputs = []
        for (_, _, whole), types in zip(self.tensors, self.types, strict=True):
            shard = whole.detach()
            for dim, ranks in zip(types, self.mesh, strict=True):
                shard = shard.chunk(ranks, dim)[0] if isinstance(dim, int) else shard
            is_changed = any(p.mutated for p in self.signature.parameters.values())
            if is_changed or shard.shape != whole.shape:
                shard = copy_of(shard, whole)
            inputs.append(annotate(shard.requires_grad_(whole.requires_grad), types, self.axes))
        alike = communicators.replaced(_AllRanksAlike(self.mesh[-1]))
        with alike, spmd.set_current_mesh(frozenset(self.axes)), typecheck(local=local_mode):
            results = self._run(inputs, self.scalars)
        return [types_of(y, self.axes) for y in results]

    def fault(self, output_types, whole_sizes):
        """Say what differs from the whole call with these size arguments; None if nothing does."""
        wholes = [copy_of(x, x) for _, _, x in self.tensors]
        with alone():
            expected = self._run(wholes, whole_sizes)
        shards = [
            local_tensors(x, types, self.mesh)
            for (_, _, x), types in zip(self.tensors, self.types, strict=True)
        ]
        inputs = {
            at: [copy_of(x[at], like) for x, like in zip(shards, wholes, strict=True)]
            for at in coordinates_of(self.mesh)
        }
        outputs = self._on_ranks(lambda at: self._run(inputs[at], self.scalars))
        tolerance = gradient_tolerance(None, wholes, expected)
        for i, (y, types) in enumerate(zip(expected, output_types, strict=True)):
            if not self._equals({at: ys[i] for at, ys in outputs.items()}, types, y, tolerance):
                return f"output {i} is not {types}"

        differentiable = [i for i, y in enumerate(expected) if y.grad_fn and y.numel()]
        if not differentiable or any("V" in types for types in output_types):
            return None
        grads = {i: torch.randn_like(expected[i]) for i in differentiable}
        torch.autograd.backward([expected[i] for i in grads], list(grads.values()))
        terms = [
            local_tensors(g, gradient_types(output_types[i]), self.mesh) for i, g in grads.items()
        ]
        for at, ys in outputs.items():
            torch.autograd.backward([ys[i] for i in grads], [term[at] for term in terms])
        for i, (x, types) in enumerate(zip(wholes, self.types, strict=True)):
            found = {at: xs[i].grad for at, xs in inputs.items()}
            if x.grad is not None and not self._equals(
                found, gradient_types(types), x.grad, tolerance
            ):
                return f"the gradient of {self.tensors[i][0]} is not {gradient_types(types)}"
        return None

    def _equals(self, by_rank, types, expected, tolerance):
        if "V" in types:  # it promises nothing
            return True
        by_rank = {at: _widened(x) for at, x in by_rank.items()}
        expected = _widened(expected)
        terms = list(by_rank.values()) if "P" in types else []  # each is rounded by itself
        sizes = [x.nan_to_num(0, 0, 0).abs().max() for x in (expected, *terms) if x.numel()]
        scale = max(sizes, default=0)
        try:
            return all(
                torch.allclose(
                    found, expected, rtol=0, atol=float(tolerance * scale), equal_nan=True
                )
                for found in assemble(by_rank, placements_of(types), self.mesh, expected.shape)
            )
        except ShapeMismatch:
            return False


def _widened(tensor):
    is_raw = tensor.itemsize == 1 and tensor.is_floating_point()
    return (tensor.view(torch.uint8) if is_raw else tensor).detach().double()


class _AllRanksAlike:
    """A communicator that gives tensors of the right shapes."""

    rank = 0

    def __init__(self, size):
        self.size = size

    def all_gather(self, rows):
        return torch.cat([rows] * self.size)

    def reduce_scatter(self, rows):
        return rows.chunk(self.size)[0].clone()

    def all_reduce(self, tensor):
        return tensor.clone()


def size_choices(sizes, factors, change):
    """Yield the size arguments with `change(size, factor)` for every choice of factors."""
    choices = []
    for value in sizes.values():
        entries = [value] if isinstance(value, int) else value
        of_entries = [dict.fromkeys(change(n, f) for f in factors) for n in entries]
        lists = [list(c) for c in itertools.product(*of_entries)]
        choices.append([c[0] for c in lists] if isinstance(value, int) else lists)
    return [dict(zip(sizes, values, strict=True)) for values in itertools.product(*choices)]
