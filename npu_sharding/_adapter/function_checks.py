"""What a `sharded` function must not do. Every rank runs it, so every rank raises."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import Tensor
from torch.autograd.graph import Node

from .._errors import ShardingError, SpecError
from .._notation.signature import Signature
from .._planning.plan import Plan
from . import internals, ops


def results_of(signature: Signature, result: object) -> Sequence[object]:
    """Return one value for each return of the pattern; raise if the result does not fit that."""
    kinds = signature.returns
    results = () if result is None else result
    if len(kinds) == 1:
        results = [result]
    if (
        isinstance(results, (list, tuple))
        and len(results) == len(kinds)
        and all(map(_is_of_kind, results, kinds))
    ):
        return results
    found = internals.pytree.tree_map(lambda value: type(value).__name__, result)
    raise SpecError(
        f"{signature.name} returns {found}, but its pattern has {len(kinds)} outputs "
        f"({', '.join(kinds)}). Describe each in order, and annotate a list as list[Tensor]."
    )


def _is_of_kind(value: object, kind: str) -> bool:
    if kind == "tensor":
        return value is None or isinstance(value, Tensor)
    if kind == "tensors":
        return isinstance(value, (list, tuple))
    return not holds_tensor(value)


def holds_tensor(value: object) -> bool:
    return bool(ops.tensors_in(value))


def refuse_writes(plan: Plan, shards: Sequence[Tensor]) -> None:
    """Each shard came with a version counter of its own, which was 0."""
    for slot, shard in zip(plan.call.expanded.inputs, shards, strict=True):
        if shard._version:
            raise ShardingError(
                f"{plan.call.signature.name} writes to '{slot.key}', which may be a copy. Let it "
                "return a new tensor, or make it a torch.library.custom_op with mutates_args."
            )


def input_nodes_reached(
    signature: Signature, results: Sequence[object], input_nodes: Collection[Node | None]
) -> set[Node]:
    """Search the autograd graph from the results back. Return the arguments' nodes that it finds.

    Raise if it finds a leaf: a parameter that is no argument would get just this rank's term of its
    gradient.
    """
    tensors = ops.tensors_in(results)
    captured = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
    pending = [tensor.grad_fn for tensor in tensors]
    seen: set[Node] = set()
    while pending and not captured:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if node in input_nodes:
            continue
        pending += [earlier for earlier, _ in node.next_functions]
        if hasattr(node, "variable"):  # AccumulateGrad
            captured.append(node.variable)
    if captured:
        raise ShardingError(
            f"{signature.name} uses a tensor of {list(captured[0].shape)} that requires a "
            "gradient and is no argument. Pass it in, and name it in the pattern."
        )
    return {node for node in input_nodes if node in seen}
