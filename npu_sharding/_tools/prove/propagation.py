"""Propagate placements through the steps of a reference, from its inputs to its results.

There are three traces: one on the whole tensors and one on each of two ranks. So steps and tensors
come in threes here, with the whole one first. To find the placement of a step's output, the step
runs on random inputs, and its two local results are matched with the whole one. Random values are
enough for that, since a single ATen op has no hidden threshold.

A "problem" is text that completes the sentence "the reference ...". It is "" if there is none.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._adapter import ops
from ..._notation.rules import REPLICATE, PlacementInfo
from .compare import compare
from .findings import caught
from .shards import reduce
from .tolerance import result_tolerance
from .tracing import COPIES, READ, Step, Trace, TracedTensor, View

BRANCHES_ON_SIZE = "takes other steps when the split dim has another size"

_INDEXING_OPS = ("index", "index_put", "index_put_impl")
#: The ops, besides views, that may take a `Partial` or give a `Partial` sum. Whether one does so in
#: a given step is still tested on random inputs.
_LINEAR_OPS = """
    index index_put index_put_impl add sub rsub mul div neg addcmul addcdiv lerp where copy
    masked_fill to_copy sum mean cumsum mm bmm mv dot addmm addmv baddbmm addbmm convolution cat
    stack flip roll repeat tril triu constant_pad_nd index_select gather embedding index_add view
    index_copy scatter scatter_add nll_loss_forward bincount count_nonzero avg_pool2d
    embedding_bag embedding_bag_forward_only embedding_dense_backward softmax_backward_data
""".split()  # noqa: SIM905
#: The same for `Partial("max")` and `Partial("min")`.
_MAX_OPS = ("amax", "max", "maximum", "any", "logical_or", "bitwise_or")
_MIN_OPS = ("amin", "min", "minimum", "all", "logical_and", "bitwise_and")
#: Stands for `Replicate` in a list of reduce ops, as it does in `PlacementInfo.reduce_op`.
_NO_REDUCTION = ""


class TensorState(NamedTuple):
    """What is known of a tensor in the traces.

    Attributes:
        problem: why no placement describes it, so that the ranks cannot compute it on their own.
            That counts against the rule only if a result depends on the tensor.
        constants: its three values, if it depends on no input's values, as with `arange`.
    """

    placement: PlacementInfo = REPLICATE
    problem: str = ""
    constants: Sequence[Tensor] = ()


class Propagation:
    """Follows the placements of a rule's inputs through the three traces.

    `is_only_validation(n)` tells whether the reference uses its n-th `READ` only to raise.
    """

    def __init__(
        self,
        traces: Sequence[Trace],
        input_placements: Sequence[PlacementInfo],
        is_only_validation: Callable[[int], bool],
    ) -> None:
        self._traces = traces
        self._is_only_validation = is_only_validation
        self._num_reads = 0
        self._states: dict[View, TensorState] = {
            tensor.view: TensorState(placement)
            for tensor, placement in zip(traces[0].inputs, input_placements, strict=True)
        }

    def run(self) -> str:
        """Find the state of every tensor. Return a problem that spoils all results, if any."""
        whole, *local_traces = self._traces
        local_steps = [iter(trace.steps_without_copies()) for trace in local_traces]
        for step in whole.steps:
            if step.name in COPIES:
                self._follow_copy(step)
                continue
            steps = [step]
            for remaining in local_steps:
                local = next(remaining, None)
                if local is None or (local.name, len(local.inputs)) != (
                    step.name,
                    len(step.inputs),
                ):
                    return BRANCHES_ON_SIZE
                steps.append(local)

            by_input = zip(*(each.inputs for each in steps), strict=True)
            input_states = [self.state_of(tensors) for tensors in by_input]
            if step.name != READ:
                self._follow_op(steps, input_states)
            elif not self._is_read_allowed(input_states):
                return "decides something in Python by a value that differs between ranks"
        has_steps_left = any(next(remaining, None) is not None for remaining in local_steps)
        return BRANCHES_ON_SIZE if has_steps_left else ""

    def state_of(self, tensors: Sequence[TracedTensor]) -> TensorState:
        """Return a tensor's state. One that no step has made is a captured constant."""
        view = tensors[0].view
        if view not in self._states:
            values = [torch.empty(0) if t.captured is None else t.captured for t in tensors]
            self._states[view] = _constant_state(values, "")
        return self._states[view]

    def _follow_copy(self, step: Step) -> None:
        state = self.state_of(step.inputs * 3)
        if step.name == "clone":  # a later write to the clone must not change the original's values
            state = state._replace(constants=[tensor.clone() for tensor in state.constants])
        self._states[step.outputs[0].view] = state

    def _is_read_allowed(self, input_states: Sequence[TensorState]) -> bool:
        number = self._num_reads
        self._num_reads += 1
        is_same_on_all_ranks = all(
            state.placement == REPLICATE and not state.problem for state in input_states
        )
        return is_same_on_all_ranks or self._is_only_validation(number)

    def _follow_op(self, steps: Sequence[Step], input_states: Sequence[TensorState]) -> None:
        output_states = _output_states(steps, input_states)
        is_in_place = any(p.mutated for p in ops.signature_of(steps[0].op).parameters.values())
        # An op such as `split` may give a rank fewer outputs than it gives the whole call.
        num_outputs = min(len(step.outputs) for step in steps)
        for output, state in zip(steps[0].outputs[:num_outputs], output_states, strict=False):
            if is_in_place:
                self._update_aliases(output.view, state)
            self._states[output.view] = state

    def _update_aliases(self, written: View, new: TensorState) -> None:
        """Update the state of every view of a storage, after a step has written to one of them."""
        for view, old in self._states.items():
            if view.storage != written.storage:
                continue
            if new.constants and old.constants:
                # The step has run on the stored values, which are views of one another too.
                self._states[view] = _constant_state(old.constants, old.problem or new.problem)
                continue

            placement = old.placement
            if new.placement.kind == "P":
                # Zeros are valid terms of a sum, so they become `Partial` with what is written.
                was_all_zeros = bool(old.constants) and not old.constants[0].any()
                is_overwritten = math.prod(view.shape) == math.prod(written.shape)
                if was_all_zeros or is_overwritten:
                    placement = new.placement
            problem = new.problem or old.problem
            # Two views may number the sharded dim differently, so the dims are not compared.
            if not problem and placement._replace(dim=0) != new.placement._replace(dim=0):
                problem = "writes to a part of a tensor that is placed in another way"
            self._states[view] = TensorState(placement, problem)


def _constant_state(values: Sequence[Tensor], problem: str) -> TensorState:
    placement = _infer_placement(values, split_factors=[1], reduce_ops=[_NO_REDUCTION])
    if placement is None:
        problem = problem or "uses a position along the split dim, as arange gives it"
        return TensorState(REPLICATE, problem, values)
    return TensorState(placement, problem, values)


def _output_states(steps: Sequence[Step], input_states: Sequence[TensorState]) -> list[TensorState]:
    """Return the state of each output of a step."""
    step = steps[0]
    num_outputs = len(step.outputs)
    reads_only_shapes = step.name.startswith("new_") or step.name.endswith("_like")
    used = [] if reads_only_shapes else input_states
    problem = _inherited_problem(steps, used)

    if all(state.constants for state in used):
        with caught():
            by_output = _run_step(steps, input_states, min_integer=0)
            if "empty" in step.name:  # uninitialised memory would differ between the three
                by_output = [[tensor.zero_() for tensor in values] for values in by_output]
            problem = problem or next((state.problem for state in used if state.problem), "")
            return [_constant_state(values, problem) for values in by_output]
    if problem:
        return [TensorState(problem=problem)] * num_outputs

    has_only_replicated_inputs = {state.placement for state in used} == {REPLICATE}
    if has_only_replicated_inputs:
        arguments = step.shapes_and_scalars()
        if all(local.shapes_and_scalars() == arguments for local in steps[1:]):
            return [TensorState(REPLICATE)] * num_outputs
    return _states_by_experiment(steps, input_states, used)


def _inherited_problem(steps: Sequence[Step], used: Sequence[TensorState]) -> str:
    """Return the first problem that a step gets from its tensors or its scalars."""
    step = steps[0]
    for state in used:
        # In `x[arange(len(x)), target]` each rank rightly counts its own rows from 0.
        is_constant_index = bool(state.constants) and step.name in _INDEXING_OPS
        if state.problem and not is_constant_index:
            return state.problem
    if any(local.non_size_scalars() != step.non_size_scalars() for local in steps[1:]):
        return f"computes with the size of the split dim, in {step.name}"
    return ""


def _states_by_experiment(
    steps: Sequence[Step], input_states: Sequence[TensorState], used: Sequence[TensorState]
) -> list[TensorState]:
    """Find the outputs' placements by running the step on random inputs."""
    step = steps[0]
    input_reduce_ops = {state.placement.reduce_op for state in used} - {_NO_REDUCTION}
    if input_reduce_ops:
        what = "of a partial tensor"
    elif used:
        what = "along the split dim"
    else:
        what = "a constant"
    needs_collective = TensorState(problem=f"computes {step.name} {what}, which takes all ranks")

    reduce_ops = []
    if step.name in _MAX_OPS:
        reduce_ops.append("max")
    if step.name in _MIN_OPS:
        reduce_ops.append("min")
    if step.name in _LINEAR_OPS or step.op.is_view:
        reduce_ops += list(input_reduce_ops) or ["sum"]
    if not input_reduce_ops <= set(reduce_ops):
        return [needs_collective] * len(step.outputs)
    if all(state.placement == REPLICATE or state.constants for state in used):
        reduce_ops = [_NO_REDUCTION]
    split_factors = [state.placement.split_factor for state in used if state.placement.kind == "S"]

    # On a few elements a placement may fit by chance, as when a sort leaves them in order. So such
    # a step runs several times, and must give the same placement each time.
    has_small_input = any(math.prod(tensor.shape) < 64 for tensor in step.inputs)
    may_fit_by_chance = (
        has_small_input and not step.op.is_view and torch.Tag.pointwise not in step.op.tags
    )
    placements = _run_experiment(steps, input_states, split_factors, reduce_ops)
    if may_fit_by_chance:
        for _ in range(5):
            again = _run_experiment(steps, input_states, split_factors, reduce_ops)
            pairs = zip(placements or again, again, strict=False)
            placements = [old if old == new else None for old, new in pairs]
    return [needs_collective if p is None else TensorState(p) for p in placements]


def _run_experiment(
    steps: Sequence[Step],
    input_states: Sequence[TensorState],
    split_factors: Sequence[int],
    reduce_ops: Sequence[str],
) -> list[PlacementInfo | None]:
    """Run a step once on random inputs, and return the placement that fits each output, or None."""
    # A divisor must not be 0. Any other step gets a second try if it raises: see `_random_inputs`.
    min_integers = (1,) if steps[0].name == "div" else (0, 1)
    for min_integer in min_integers:
        with caught():
            by_output = _run_step(steps, input_states, min_integer)
            return [_infer_placement(values, split_factors, reduce_ops) for values in by_output]
    return [None] * len(steps[0].outputs)


def _run_step(
    steps: Sequence[Step], input_states: Sequence[TensorState], min_integer: int
) -> list[Sequence[Tensor]]:
    """Run a step whole and on both ranks, and return the three values of each of its outputs.

    A constant input has its true values. Any other is random, and placed as its state says.
    """
    values_by_view: dict[View, Sequence[Tensor]] = {}  # so `x * x` gets one tensor twice
    by_input = []
    for state, *tensors in zip(input_states, *(step.inputs for step in steps), strict=True):
        view = tensors[0].view
        if view not in values_by_view:
            values_by_view[view] = state.constants or _random_inputs(
                tensors, state.placement, min_integer
            )
        by_input.append(values_by_view[view])

    has_partial_input = any(state.placement.kind == "P" for state in input_states)
    has_only_constants = all(state.constants for state in input_states)

    def prepare(tensor: Tensor) -> Tensor:
        if has_partial_input and tensor.is_floating_point():
            return tensor.to(torch.float64, copy=True)  # so that the terms add up closely
        if has_only_constants:
            return tensor  # an in-place step must change the stored values
        return tensor.clone()

    by_trace = [
        step.run([prepare(values[i]) for values in by_input]) for i, step in enumerate(steps)
    ]
    return list(zip(*by_trace, strict=True))


def _random_inputs(
    tensors: Sequence[TracedTensor], placement: PlacementInfo, min_integer: int
) -> list[Tensor]:
    """Return two random local tensors with this placement, after the whole tensor that they make.

    Integers go from `min_integer` up to the greatest value in the trace. If that value is 0, then
    a `min_integer` of 0 gives zeros and ones, and 1 gives only zeros, which can index a dim of 1.
    """
    whole, *local_tensors = tensors

    def draw(tensor: TracedTensor) -> Tensor:
        if tensor.dtype.is_floating_point or tensor.dtype.is_complex:
            return torch.randn(tensor.shape).to(tensor.dtype)
        high = max(whole.max_value, 0)
        if min_integer == 0 or tensor.dtype == torch.bool:
            high = max(high, 1)
        return torch.randint(min(min_integer, high), high + 1, tensor.shape).to(tensor.dtype)

    if placement.kind == "R":
        return [draw(whole)] * 3
    drawn = [draw(tensor) for tensor in local_tensors]
    if placement.kind == "S":
        return [_join_shards(drawn, placement.dim, placement.split_factor), *drawn]
    terms = [_as_term(tensor) for tensor in drawn]
    return [reduce(terms, placement.reduce_op), *terms]


def _as_term(tensor: Tensor) -> Tensor:
    """Make a tensor such that the sum of two neither rounds much nor overflows."""
    if tensor.is_floating_point():
        return tensor.double()
    if tensor.dtype in (torch.int8, torch.uint8):
        return tensor // 2
    return tensor


def _join_shards(shards: Sequence[Tensor], dim: int, split_factor: int) -> Tensor:
    blocks = [
        shard.unflatten(dim, (split_factor, shard.shape[dim] // split_factor)) for shard in shards
    ]
    return torch.cat(blocks, dim + 1).flatten(dim, dim + 1)


def _infer_placement(
    values: Sequence[Tensor], split_factors: Sequence[int], reduce_ops: Sequence[str]
) -> PlacementInfo | None:
    """Return the placement by which two local tensors make up the whole one, or None.

    Args:
        values: the whole tensor and the two local ones.
        split_factors: those that are tried first, for a shard.
        reduce_ops: the only ones that are tried, for local tensors of the whole one's shape.
    """
    whole, *local_tensors = values

    def equals_whole(tensor: Tensor) -> bool:
        return compare(tensor, whole, result_tolerance(whole)).ok

    if any(local.ndim != whole.ndim for local in local_tensors):
        return None
    shorter_dims = [
        dim
        for dim in range(whole.ndim)
        if any(local.shape[dim] != whole.shape[dim] for local in local_tensors)
    ]

    if not shorter_dims:
        for reduce_op in reduce_ops:
            if reduce_op == _NO_REDUCTION:
                if all(map(equals_whole, local_tensors)):
                    return REPLICATE
            elif equals_whole(reduce(local_tensors, reduce_op)):
                return PlacementInfo("P", reduce_op=reduce_op)
    elif len(shorter_dims) == 1:
        (dim,) = shorter_dims
        common_divisor = math.gcd(*(local.shape[dim] for local in local_tensors))
        for split_factor in (*split_factors, *range(1, min(common_divisor, 4096) + 1)):
            if common_divisor % split_factor != 0:
                continue
            if equals_whole(_join_shards(local_tensors, dim, split_factor)):
                return PlacementInfo("S", dim, split_factor)
    return None
