"""The cheapest plan of a call, found by trying every plan.

This follows the cost model of docs/planning.md, and shares no code with the planner: it imports
nothing of the package. A placement is "R", "P", or the dim that is sharded. Every element has
4 bytes.
"""

import heapq
import itertools
import math
from functools import cache
from typing import NamedTuple

R, P = "R", "P"
ITEMSIZE = 4
#: The steps of a fixed route, from and to, in the order in which it takes them.
STEP_ORDER = [(R, "S"), (P, "S"), ("S", "S"), (P, R), ("S", R), (R, P)]


class Rule(NamedTuple):
    inputs: tuple
    outputs: tuple
    has_body: bool = False


class Op(NamedTuple):
    """A dim of a shape is a number, or a letter that each call gives a size."""

    inputs: dict
    outputs: list
    rules: list  # besides the one that replicates all
    gradients_of: tuple = ()  # for a backward op, the input that each output is the gradient of
    reduces_rows: bool = False  # whether the body all-reduces one number for each row


OPS = {
    "npu_add_rms_norm": Op(
        inputs={"x1": ("a", "b", "c"), "x2": ("a", "b", "c"), "gamma": ("c",)},
        outputs=[("a", "b", "c"), ("a", "b", 1), ("a", "b", "c")],
        rules=[
            Rule((0, 0, R), (0, 0, 0)),
            Rule((1, 1, R), (1, 1, 1)),
            Rule((2, 2, 0), (2, R, 2), has_body=True),
        ],
        reduces_rows=True,
    ),
    "npu_rms_norm_backward": Op(
        inputs={"dy": ("a", "c"), "input": ("a", "c"), "gamma": ("c",), "rstd": ("a", 1)},
        outputs=[("a", "c"), ("c",)],
        rules=[
            Rule((0, 0, R, 0), (0, P)),
            Rule((1, 1, 0, R), (1, 0), has_body=True),
            Rule((P, R, R, R), (P, P)),
        ],
        gradients_of=("input", "gamma"),
        reduces_rows=True,
    ),
    "npu_rotary_mul": Op(
        inputs={"input": ("a", "b", 8), "r1": ("a", 1, 8), "r2": ("a", 1, 8)},
        outputs=[("a", "b", 8)],
        rules=[
            Rule((0, 0, 0), (0,)),
            Rule((1, R, R), (1,)),
            Rule((P, R, R), (P,)),
            Rule((R, P, P), (P,)),
        ],
    ),
    "npu_moe_token_unpermute": Op(
        inputs={"permuted_tokens": (24, "c"), "sorted_indices": (24,), "probs": (6, 4)},
        outputs=[(6, "c")],
        rules=[
            Rule((1, R, R), (1,)),
            Rule((0, R, R), (P,), has_body=True),
            Rule((P, R, R), (P,)),
            Rule((R, R, P), (P,)),
        ],
    ),
}
INTEGER_INPUTS = {"sorted_indices"}


class Call(NamedTuple):
    op: str
    mesh: tuple
    sizes: dict
    placements: dict  # for each input, one for each mesh dim

    def shape(self, dims):
        return tuple(self.sizes.get(dim, dim) for dim in dims)


def random_call(rng, mesh_ndim):
    op = rng.choice(sorted(OPS))
    mesh = tuple(rng.choice([2, 3, 4]) for _ in range(mesh_ndim))
    sizes = {dim: rng.choice([2, 5, 12, 64]) for dim in "abc"}
    placements = {}
    for name, dims in OPS[op].inputs.items():
        choices = [R, *range(len(dims))]
        if name not in INTEGER_INPUTS:
            choices.append(P)
        placements[name] = tuple(rng.choice(choices) for _ in mesh)
    return Call(op, mesh, sizes, placements)


def largest_shard(shape, placements, mesh):
    """The first chunk is the largest, and a collective pads the others to its size."""
    shape = list(shape)
    for placement, ranks in zip(placements, mesh, strict=True):
        if placement not in (R, P):
            shape[placement] = math.ceil(shape[placement] / ranks)
    return shape


def _local_bytes(shape, placements, mesh):
    return math.prod(largest_shard(shape, placements, mesh)) * ITEMSIZE


def _step_bytes(shape, before, mesh, mesh_dim, new):
    """Return the bytes to change the placement on one mesh dim; None if no collective does it."""
    old, ranks = before[mesh_dim], mesh[mesh_dim]
    sharded_further_in = set(before[mesh_dim + 1 :]) - {R, P}
    if old in sharded_further_in or new in sharded_further_in:
        return None
    if old == R:  # each rank keeps a slice, or a term
        return 0
    if new == P:
        return None
    local = largest_shard(shape, before, mesh)
    if old == P and new == R:  # all-reduce
        return 2 * (ranks - 1) * math.prod(local) * ITEMSIZE // ranks
    # An all-gather sends the local tensor to each other rank. A reduce-scatter or an all-to-all
    # sends one chunk of it.
    return (ranks - 1) * _local_bytes(local, [new], [ranks])


@cache
def shortest_route(shape, source, target, mesh):
    """Return the fewest bytes of any steps to R or to the target, by Dijkstra's search."""
    order = itertools.count()  # breaks ties, since placements cannot be compared
    queue, seen = [(0, next(order), source)], set()
    while True:
        sent, _, now = heapq.heappop(queue)
        if now == target:
            return sent
        if now in seen:
            continue
        seen.add(now)
        for mesh_dim, placement in enumerate(now):
            for new in {target[mesh_dim], R} - {placement}:
                step = _step_bytes(shape, now, mesh, mesh_dim, new)
                if step is not None:
                    after = (*now[:mesh_dim], new, *now[mesh_dim + 1 :])
                    heapq.heappush(queue, (sent + step, next(order), after))


@cache
def fixed_route(shape, source, target, mesh):
    """Return the bytes of the route that undoes no step, and shrinks a tensor before it grows."""
    if source == target:
        return 0

    def is_final(placements, mesh_dim):
        """Whether it can stay. A shard can only if the shards around it are the target's too."""
        placement = placements[mesh_dim]
        if placement != target[mesh_dim] or placement in (R, P):
            return placement == target[mesh_dim]
        return all(
            (placements[k] == placement) == (target[k] == placement) for k in range(mesh_dim)
        )

    steps = []
    wanted = {new for old, new in zip(source, target, strict=True) if old != new}
    for mesh_dim, old in enumerate(source):
        if is_final(source, mesh_dim):
            continue
        for new in {target[mesh_dim], R} - {old}:
            after = (*source[:mesh_dim], new, *source[mesh_dim + 1 :])
            sent = _step_bytes(shape, source, mesh, mesh_dim, new)
            makes_way = new == R and old != P
            if sent is not None and (makes_way or is_final(after, mesh_dim)):
                kind = STEP_ORDER.index((_kind(old), _kind(new)))
                clears_a_wanted_dim = _kind(old) == "S" and old in wanted
                steps.append(((kind, not clears_a_wanted_dim, mesh_dim), sent, after))
    _, sent, after = min(steps)
    return sent + fixed_route(shape, after, target, mesh)


def _kind(placement):
    return placement if placement in (R, P) else "S"


def plans(call):
    """Yield each choice of one rule for each mesh dim."""
    op = OPS[call.op]
    replicate = Rule((R,) * len(op.inputs), (R,) * len(op.outputs))
    choices = []
    for given in zip(*call.placements.values(), strict=True):
        choices.append([replicate] if given == replicate.inputs else [replicate, *op.rules])
    return itertools.product(*choices)


def bytes_now(call, plan, route=fixed_route):
    """What a rank sends during the call."""
    op, total = OPS[call.op], 0
    targets = list(zip(*(rule.inputs for rule in plan), strict=True))
    for (name, dims), target in zip(op.inputs.items(), targets, strict=True):
        total += route(call.shape(dims), call.placements[name], target, call.mesh)
    if op.reduces_rows:
        first_shape = call.shape(next(iter(op.inputs.values())))
        rows = math.prod(largest_shard(first_shape, targets[0], call.mesh)[:-1])
        for rule, ranks in zip(plan, call.mesh, strict=True):
            if rule.has_body:
                total += 2 * (ranks - 1) * rows * ITEMSIZE // ranks
    return total


def bytes_later(call, plan, route=fixed_route):
    """The gradients' ways back to their inputs; or else a reduce-scatter of each partial output."""
    op, total = OPS[call.op], 0
    for n, dims in enumerate(op.outputs):
        shape, placements = call.shape(dims), tuple(rule.outputs[n] for rule in plan)
        if op.gradients_of:
            target = tuple(R if p == P else p for p in call.placements[op.gradients_of[n]])
            total += route(shape, placements, target, call.mesh)
        else:
            ranks = math.prod(size for size, p in zip(call.mesh, placements, strict=True) if p == P)
            total += (ranks - 1) * _local_bytes(shape, placements, call.mesh) // ranks
    return total


def cost(call, plan, route=fixed_route):
    return bytes_now(call, plan, route) + bytes_later(call, plan, route)


def least_cost(call, route=fixed_route):
    return min(cost(call, plan, route) for plan in plans(call))
