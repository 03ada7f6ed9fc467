"""A second witness for a rule, which reads the reference's structure and not the sample's values.

The reference is traced on the whole tensors and on two shards. A rule stands if the traces take
the same steps, and no step on the way to an output would need a collective. Each step is one ATen
op, which hides no threshold, so fresh random tensors show where its results lie. Two more traces,
on small and on huge meta tensors, find a branch on a size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._adapter import ops
from ..._adapter.internals import pytree
from ..._notation.rules import REPLICATE, PlacementInfo
from ..._notation.signature import Arguments, get_item, set_item
from ..._planning.plan import Plan
from ..._runtime.local_call import slot_number
from .compare import Key, compare
from .findings import caught
from .shards import reduce
from .tolerance import result_tolerance
from .tracing import COPIES, READ, Ref, Step, Trace, tensors_in

_INDEXING = ("index", "index_put", "index_put_impl")
#: What may make or take a partial tensor, besides a view. The experiment must agree too.
_LINEAR = """index index_put index_put_impl add sub rsub mul div neg addcmul addcdiv lerp where copy
    masked_fill to_copy sum mean cumsum mm bmm mv dot addmm addmv baddbmm addbmm convolution cat
    stack flip roll repeat tril triu constant_pad_nd index_select gather embedding index_add view
    index_copy scatter scatter_add nll_loss_forward bincount count_nonzero avg_pool2d
    embedding_bag embedding_bag_forward_only embedding_dense_backward softmax_backward_data
""".split()  # noqa: SIM905
_EXTREMES = {
    "max": ("amax", "max", "maximum", "any", "logical_or", "bitwise_or"),
    "min": ("amin", "min", "minimum", "all", "logical_and", "bitwise_and"),
}
_SCALE = 2**20
_BRANCHES = "takes other steps when the split dim has another size"


class UnreadableReference(Exception):
    """The reference cannot be read, so it speaks neither for a rule nor against it."""


class _Value(NamedTuple):
    """Where a tensor lies. A constant has its values, for the whole call and for each shard."""

    placement: PlacementInfo = REPLICATE
    problem: str = ""  # why it lies nowhere
    constant: Sequence[Tensor] = ()


def find_violation(
    reference: Callable[..., Any], plan: Plan, arguments: Arguments
) -> tuple[Key | str, str] | None:
    """Return the output for which the reference does not bear out a 1-D plan's rule, and why."""
    (rule,), call = plan.rules, plan.call
    size = max(4, call.binding.sizes[rule.dim]) if rule.dim else 0
    parts = [range(size), range(size // 2), range(size // 2, size)] if rule.dim else [range(0)]
    traces = [
        Trace(reference, call.signature, _slice_call(plan, arguments, part)) for part in parts
    ]
    for error in (error for trace in traces for error in trace.errors):
        raise UnreadableReference(f"the reference raises on the CPU: {error}")
    for step in traces[0].steps:
        if step.op is not None and step.op.namespace not in ("aten", "prims", "profiler"):
            raise UnreadableReference(
                f"the reference calls {step.op.name()}, which is not plain PyTorch."
            )

    def only_raises(read: int) -> bool:
        """Whether a value that is read serves just to refuse bad input."""
        value, steps = traces[0].reads[read], [_plain(step) for step in traces[0].steps]
        answers = [not value] if isinstance(value, bool) else [-_SCALE, _SCALE]
        others = [
            Trace(
                reference,
                call.signature,
                _slice_call(plan, arguments, parts[0]),
                traces[0],
                {read: x},
            )
            for x in (answers if isinstance(value, (int, float)) else ())
        ]
        refusing = [other for other in others if other.errors and other.ends_at_answer]
        rest = ([_plain(step) for step in o.steps] for o in others if o not in refusing)
        return bool(refusing) and all(other == steps for other in rest)

    walk = _Propagation(traces if rule.dim else traces * 3, rule.inputs, only_raises)
    if rule.dim and not walk.problem:
        calls = (_slice_call(plan, arguments, range(size * scale), "meta") for scale in (1, _SCALE))
        walk.problem = _by_size(*(Trace(reference, call.signature, c, traces[0]) for c in calls))
    fix = "Drop the rule; or, if it does hold, write the reference without that."
    if walk.problem:
        return "", f"the reference {walk.problem}. {fix}"
    names = [slot.name for slot in call.expanded.inputs]
    for key, ref in traces[0].results.items():
        if isinstance(key, str):
            wanted = rule.inputs[names.index(key)]
        else:
            wanted = rule.outputs[slot_number(plan, *key)]
        found = walk.value_of([ref] * 3)
        if found.problem:
            return key, f"the reference {found.problem}. {fix}"
        if found.placement != wanted and not found.constant and math.prod(ref.shape):
            return key, f"the reference makes it {found.placement}, and not {wanted}."
    return None


def _slice_call(plan: Plan, arguments: Arguments, part: range, device: str = "cpu") -> Arguments:
    """Return the call on some items of the split dim. Past their end, they repeat."""
    (rule,), call = plan.rules, plan.call
    cut = arguments | call.size_arguments(call.binding.sizes | dict.fromkeys(rule.dims, len(part)))
    for slot, (kind, d, blocks, *_) in zip(call.expanded.inputs, rule.inputs, strict=True):
        tensor = get_item(arguments, slot.key, slot.index).detach().to(device, copy=True)
        if kind == "S":
            size = call.binding.sizes[rule.dims[0]]
            index = torch.arange(part.start, part.stop, device=device) % size
            items = tensor.unflatten(d, (blocks, size, -1)).index_select(d + 1, index)
            tensor = items.flatten(d, d + 2)
        set_item(cut, slot.key, slot.index, tensor)
    return cut


def _by_size(small: Trace, huge: Trace) -> str:
    """Return what the reference does otherwise on a huge dim, as far as meta tensors take it."""
    steps = ([step for step in trace.steps if step.name not in COPIES] for trace in (small, huge))
    for a, b in itertools.zip_longest(*steps):
        if (a is None and small.errors) or (b is None and huge.errors):
            break
        if a is None or b is None or a.name != b.name:
            return _BRANCHES
        if a.name not in (READ, "lt", "le", "gt", "ge") and _scalars(a) != _scalars(b):
            return f"computes with the size of the split dim, in {a.name}"
        for x, y in zip(a.outputs, b.outputs, strict=False):
            if any(m not in (n, n * _SCALE) for n, m in zip(x.shape, y.shape, strict=False)):
                return f"sets a limit to the split dim, in {a.name}"
    return ""


class _Propagation:
    """Follow the placements through the traces of the whole call and of two shards."""

    def __init__(
        self,
        traces: Sequence[Trace],
        inputs: Sequence[PlacementInfo],
        only_raises: Callable[[int], bool],
    ) -> None:
        self.only_raises, self.reads = only_raises, 0
        self.values = {r.key: _Value(p) for r, p in zip(traces[0].inputs, inputs, strict=True)}
        self.problem = self._follow(traces)

    def _follow(self, traces: Sequence[Trace]) -> str:
        """Return what speaks against the rule for every output. Copies vary with the strides."""
        others = [iter([s for s in t.steps if s.name not in COPIES]) for t in traces[1:]]
        for step in traces[0].steps:
            if step.name in COPIES:
                value = self.value_of(step.inputs * 3)
                copies = [t.clone() if step.name == "clone" else t for t in value.constant]
                self.values[step.outputs[0].key] = value._replace(constant=copies)
                continue
            steps = [step, *(next(other, None) for other in others)]
            if any(
                s is None or (s.name, len(s.inputs)) != (step.name, len(step.inputs)) for s in steps
            ):
                return _BRANCHES
            if problem := self._take([s for s in steps if s]):
                return problem
        return _BRANCHES if any(next(other, None) for other in others) else ""

    def value_of(self, refs: Sequence[Ref]) -> _Value:
        if refs[0].key not in self.values:
            known = [r.value if r.value is not None else torch.empty(0) for r in refs]
            self.values[refs[0].key] = _constant(known, "")
        return self.values[refs[0].key]

    def _take(self, steps: Sequence[Step]) -> str:
        step = steps[0]
        values = [self.value_of(refs) for refs in zip(*(s.inputs for s in steps), strict=True)]
        if step.name == READ:
            is_local = any(value.problem or value.placement != REPLICATE for value in values)
            is_local, self.reads = is_local and not self.only_raises(self.reads), self.reads + 1
            return "decides something in Python by a value that differs between ranks" * is_local
        found = _results(steps, values)
        for refs, value in zip(zip(*(s.outputs for s in steps), strict=False), found, strict=False):
            is_write = any(p.mutated for p in ops.signature_of(step.op).parameters.values())
            if is_write:
                self._write(refs[0], value)
            self.values[refs[0].key] = value
        return ""

    def _write(self, ref: Ref, value: _Value) -> None:
        """Tell the other views of a storage what has been written to it."""
        for key, old in self.values.items():
            if key[0] != ref.key[0]:
                continue
            if value.constant and old.constant:  # the replay has written to the values too
                self.values[key] = _constant(old.constant, old.problem or value.problem)
                continue
            placement, is_blank = old.placement, bool(old.constant) and not old.constant[0].any()
            if value.placement.kind == "P" and (
                is_blank or math.prod(key[2]) == math.prod(ref.shape)
            ):
                placement = value.placement
            fits = placement._replace(dim=0) == value.placement._replace(dim=0)
            problem = "" if fits else "writes to a part of a tensor that is placed in another way"
            self.values[key] = _Value(placement, value.problem or old.problem or problem)


def _constant(tensors: Sequence[Tensor], problem: str) -> _Value:
    placement = _infer_placement(tensors, [1], [""])
    problem = problem or (
        "" if placement else "uses a position along the split dim, as arange gives it"
    )
    return _Value(placement or REPLICATE, problem, tensors)


def _results(steps: Sequence[Step], values: Sequence[_Value]) -> list[_Value]:
    step, count = steps[0], len(steps[0].outputs)
    reads_shapes = step.name.startswith("new_") or step.name.endswith("_like")
    read = [] if reads_shapes else values
    doubts = [v.problem for v in read if not (v.constant and step.name in _INDEXING)]
    if any(_scalars(other) != _scalars(step) for other in steps[1:]):
        doubts.append(f"computes with the size of the split dim, in {step.name}")
    problem, placements = next(filter(None, doubts), ""), [v.placement for v in read]
    if all(value.constant for value in read):
        with caught():
            runs = _run(steps, values, 0)
            runs = [[t.zero_() if "empty" in step.name else t for t in run] for run in runs]
            problem = problem or next((v.problem for v in read if v.problem), "")
            return [_constant(tensors, problem) for tensors in zip(*runs, strict=True)]
    if problem:
        return [_Value(problem=problem)] * count
    if set(placements) == {REPLICATE} and all(_plain(s) == _plain(step) for s in steps[1:]):
        return [_Value()] * count
    partial = {placement.reduce_op for placement in placements if placement.reduce_op}
    allowed = [op for op, names in _EXTREMES.items() if step.name in names]
    allowed += list(partial or ["sum"]) if step.name in _LINEAR or step.op.is_view else []
    what = "a partial tensor" if partial else "along the split dim" if read else "a constant"
    mixes = _Value(
        problem=f"computes {step.name} {'of ' * bool(partial)}{what}, which takes all ranks"
    )
    if not partial <= set(allowed):
        return [mixes] * count
    if all(v.placement == REPLICATE or v.constant for v in read):
        allowed = [""]
    blocks = [placement.split_factor for placement in placements if placement.kind == "S"]
    found: list[PlacementInfo | None] = []
    is_small = any(math.prod(ref.shape) < 64 for ref in step.inputs) and not step.op.is_view
    for _ in range(6 if is_small and torch.Tag.pointwise not in step.op.tags else 1):
        new: list[PlacementInfo | None] = [None] * count
        for low in (1,) if step.name == "div" else (0, 1):  # an index of a dim of 1, or a divisor
            with caught():
                results = zip(*_run(steps, values, low), strict=True)
                new = [_infer_placement(tensors, blocks, allowed) for tensors in results]
                break
        found = [a if a == b else None for a, b in zip(found or new, new, strict=False)]
    return [_Value(placement) if placement else mixes for placement in found]


def _plain(step: Step) -> list[Any]:
    return [leaf.shape if isinstance(leaf, Ref) else repr(leaf) for leaf in step.leaves]


def _scalars(step: Step) -> list[str]:
    """Return the arguments that are no tensor, and hold no shape."""
    signature = ops.signature_of(step.op)
    leaves = [None if isinstance(x, (Ref, torch.device)) else x for x in step.leaves]
    named = signature.name_arguments(*pytree.tree_unflatten(leaves, step.tree))
    is_arange = step.name == "arange"
    kinds = {name: signature.parameters[name].kind for name in named if not is_arange}
    return [repr(named[name]) for name, kind in kinds.items() if kind not in ("int", "ints")]


def _run(steps: Sequence[Step], values: Sequence[_Value], low: int) -> list[list[Tensor]]:
    """Run a step on random tensors that are placed like its inputs: whole, and on each shard."""
    is_exact = any(value.placement.kind == "P" for value in values)
    is_replay = all(value.constant for value in values)
    made: dict[Any, Sequence[Tensor]] = {}
    columns = []
    for value, *refs in zip(values, *(step.inputs for step in steps), strict=True):
        if refs[0].key not in made:
            made[refs[0].key] = value.constant or _random(refs, value.placement, low)
        columns.append(made[refs[0].key])

    def prepared(tensor: Tensor) -> Tensor:
        if is_exact and tensor.is_floating_point():
            return tensor.to(torch.float64, copy=True)
        return tensor if is_replay else tensor.clone()

    runs = []
    for n, step in enumerate(steps):
        tensors = (prepared(column[n]) for column in columns)
        leaves = [next(tensors) if isinstance(leaf, Ref) else leaf for leaf in step.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, step.tree)
        runs.append(tensors_in(step.op(*args, **kwargs)))
    return runs


def _random(refs: Sequence[Ref], placement: PlacementInfo, low: int) -> list[Tensor]:
    def draw(ref: Ref) -> Tensor:
        if ref.dtype.is_floating_point or ref.dtype.is_complex:
            return torch.randn(ref.shape).to(ref.dtype)
        top = max(refs[0].top, 1 - low, int(ref.dtype == torch.bool))
        return torch.randint(min(low, top), top + 1, ref.shape).to(ref.dtype)

    if placement.kind == "R":
        return [draw(refs[0])] * 3
    parts = [draw(ref) for ref in refs[1:]]
    if placement.kind == "S":
        return [_join(parts, placement.dim, placement.split_factor), *parts]
    parts = [part.double() if part.is_floating_point() else _halved(part) for part in parts]
    return [reduce(parts, placement.reduce_op), *parts]


def _halved(term: Tensor) -> Tensor:
    """Keep the sum of two 8-bit terms in range."""
    return term // 2 if term.dtype in (torch.int8, torch.uint8) else term


def _join(parts: Sequence[Tensor], d: int, blocks: int) -> Tensor:
    pieces = [part.unflatten(d, (blocks, part.shape[d] // blocks)) for part in parts]
    return torch.cat(pieces, d + 1).flatten(d, d + 1)


def _infer_placement(
    tensors: Sequence[Tensor], blocks: Sequence[int], partial: Sequence[str]
) -> PlacementInfo | None:
    """Return how the shards make up the whole. `partial` lists the reductions; "" is a replica."""
    whole, *parts = tensors

    def is_whole(tensor: Tensor) -> bool:
        return compare(tensor, whole, result_tolerance(whole)).ok

    if any(part.ndim != whole.ndim for part in parts):
        return None
    axes = [d for d in range(whole.ndim) if any(part.shape[d] != whole.shape[d] for part in parts)]
    for op in () if axes else partial:
        if is_whole(reduce(parts, op)) if op else all(map(is_whole, parts)):
            return PlacementInfo("P", reduce_op=op) if op else REPLICATE
    if len(axes) == 1:
        common = math.gcd(*(part.shape[axes[0]] for part in parts))
        for count in (*blocks, *range(1, min(common, 4096) + 1)):
            if common % count == 0 and is_whole(_join(parts, axes[0], count)):
                return PlacementInfo("S", axes[0], count)
    return None
