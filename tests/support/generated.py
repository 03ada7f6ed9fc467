"""Run a generated call on real ranks, and hold every output and gradient against a formula."""

import math
import os
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from npu_sharding import ShardingError
from npu_sharding.testing import distribute

from . import on_paper
from .placing import torch_before

HAS_BALANCER = not torch_before("2.13")
MESHES = [(2,), (3,), (4,), (6,), (8,), (2, 2), (2, 3), (3, 2), (2, 4), (4, 2)]
MESHES += [(1, 2, 2), (2, 1, 2), (2, 2, 1), (2, 2, 2), (2, 2, 2), (2, 2, 2)]


class Given(NamedTuple):
    """A whole tensor in its true order. It stays plain if it has no placements."""

    whole: torch.Tensor
    placements: tuple | None
    sequence_axes: tuple = ()


def random_mesh(rng, make_mesh):
    ranks = int(os.environ["WORLD_SIZE"])
    return make_mesh(*rng.choice([m for m in MESHES if math.prod(m) == ranks]), timeout=240)


def random_placements(rng, mesh, ndim, liked=(), partial=True):
    """Most often each mesh dim shards the dim that `liked` names for it."""
    others = [Replicate(), *map(Shard, range(ndim)), *[Partial()] * partial]
    liked = liked or [None] * mesh.ndim
    return tuple(
        Shard(dim) if dim is not None and rng.random() < 0.75 else rng.choice(others)
        for dim in liked
    )


@contextmanager
def balancer(is_on=True):
    """torch's context parallelism, with its head-tail balancer."""
    if not is_on:
        yield
        return
    from torch.distributed.tensor.experimental import _attention as cp

    cp._cp_options.enable_load_balance = True
    cp._enable_context_parallel_dispatcher()
    try:
        yield
    finally:
        cp._disable_context_parallel_dispatcher()


def sequence_cuts(mesh, placements, axes):
    pairs = enumerate(placements or ())
    return [(m, p.dim) for m, p in pairs if getattr(p, "dim", None) in axes and mesh.size(m) > 1]


def shards_a_sequence(mesh, inputs):
    return any(sequence_cuts(mesh, given.placements, given.sequence_axes) for given in inputs)


def balancer_can_cut(mesh, inputs):
    """It cuts on one mesh dim, into twice as many equal chunks as that has ranks."""
    cuts = [
        (m, given.whole.shape[dim])
        for given in inputs
        for m, dim in sequence_cuts(mesh, given.placements, given.sequence_axes)
    ]
    return len({m for m, _ in cuts}) <= 1 and all(n % (2 * mesh.size(m)) == 0 for m, n in cuts)


def as_labelled(tensor, mesh, placements, axes, is_balanced):
    """Return the whole that DTensor takes a tensor's shards for."""
    for m, dim in sequence_cuts(mesh, placements, axes) if is_balanced else ():
        tensor = torch.cat(on_paper.cut(tensor, ("H", dim), mesh.size(m)), dim)
    return tensor


def _described(tensor, mesh):
    if not isinstance(tensor, DTensor):
        return tensor.detach().cpu(), [("R",)] * mesh.ndim, tensor.shape
    places = []
    for p in tensor.placements:
        if hasattr(p, "dim"):
            places.append(("S", p.dim, getattr(p, "split_factor", 1)))
        else:
            places.append(("P", p.reduce_op) if p.is_partial() else ("R",))
    return tensor._local_tensor.detach().cpu().clone(), places, tensor.shape


def _backward(outputs, grads):
    pairs = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if y.requires_grad]
    torch.autograd.backward(*zip(*pairs, strict=True))


def outcome(
    rng, mesh, call, formula, inputs, output_axes, balanced=(False, False), seeds_stay=False
):
    """Return "right" or "refused"; raise if the ranks disagree, or a value is wrong.

    `call` and `formula` take the inputs, and return a tuple. `balanced` says whether the balancer
    is on in the forward pass, and in the backward pass.
    """
    wholes = [
        g.whole.detach().double().requires_grad_() if g.whole.requires_grad else g.whole
        for g in inputs
    ]
    outputs = formula(*(t.double() if t.is_floating_point() else t for t in wholes))
    weights = [torch.randn_like(y) for y in outputs]
    needs_grad = any(t.requires_grad for t in wholes)
    if needs_grad:
        _backward(outputs, weights)
    ways = [random_placements(rng, mesh, y.ndim) for y in outputs]
    in_order = balanced[0] and balancer_can_cut(mesh, inputs)

    def labelled(tensor, placements, axes):
        return as_labelled(
            tensor.detach().float() if tensor.is_floating_point() else tensor,
            mesh,
            placements,
            axes,
            in_order,
        )

    arguments = []
    for whole, placements, axes in inputs:
        tensor = labelled(whole, placements, axes).clone().requires_grad_(whole.requires_grad)
        arguments.append(tensor if placements is None else distribute(tensor, mesh, placements))
    found, expected = {}, {}
    try:
        with balancer(balanced[0]):
            results = call(*arguments)
        seeds = []
        for n, (y, axes) in enumerate(zip(results, output_axes, strict=True)):
            found[f"output {n}"] = _described(y, mesh)
            expected[f"output {n}"] = labelled(outputs[n], y.placements, axes)
            own = [Replicate() if p.is_partial() else p for p in y.placements]
            seed = labelled(weights[n], y.placements, axes)
            seeds.append(distribute(seed, mesh, own if seeds_stay else ways[n]))
        if needs_grad:
            with balancer(balanced[1]):
                _backward(results, seeds)
        for n, (_, placements, axes) in enumerate(inputs):
            if wholes[n].requires_grad:
                assert type(arguments[n].grad) is type(arguments[n]), f"the gradient of input {n}"
                found[f"the gradient of input {n}"] = _described(arguments[n].grad, mesh)
                expected[f"the gradient of input {n}"] = labelled(wholes[n].grad, placements, axes)
    except ShardingError as error:
        found = str(error)
    except RuntimeError as error:  # the compiler quotes ours in an error of its own
        if not (found := str(error).partition("ShardingError(")[2].partition("\n")[0]):
            raise

    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (tuple(mesh.get_coordinate()), found))
    if any(isinstance(own, str) for _, own in everyone):
        assert all(own == found for _, own in everyone), "the ranks do not all refuse alike"
        return f"refused: {found}"
    for name, (_, places, shape) in found.items():
        assert all(own[name][1:] == (places, shape) for _, own in everyone), name
        parts = {rank: own[name][0] for rank, own in everyone}
        actual, wanted = on_paper.assemble(parts, places, mesh.shape, shape), expected[name].cpu()
        scale = max(1.0, float(wanted.abs().max()))
        torch.testing.assert_close(
            actual, wanted, rtol=0, atol=2e-4 * scale, msg=lambda text, n=name: f"{n}: {text}"
        )
    return "right"


class Generated(NamedTuple):
    description: str
    run: Callable  # returns what `outcome` does
    refusal: str | None  # words of the error that the call must raise; None if it must be right


def assert_as_expected(make_case, seed):
    torch.manual_seed(seed)
    case = make_case(seed)
    try:
        result = case.run()
        if case.refusal is None:
            assert result == "right", result
        else:
            assert case.refusal in result, f"'{case.refusal}' is expected, but the call is {result}"
    except Exception as error:
        raise AssertionError(f"{case.description}\n{error}") from error
