"""Run a plan on all of its ranks in one process, through the code that real ranks run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._errors import SpecError
from ..._notation.pattern import item_name
from ..._notation.rules import PlacementInfos
from ..._notation.signature import Arguments, Signature, get_item, set_item
from ..._planning.plan import Plan
from ..._runtime.local_call import LocalCall, slot_number
from ..._runtime.redistribution import repeat_slices
from . import shards
from .compare import Difference, Key, each_return, is_identical, is_left_out
from .rank_threads import run_ranks
from .shards import Rank

Results = dict[Key | str, Any]  # the returns, and the inputs that the op writes to
SEED = 0x5EED  # not one that users pick, or our random numbers would be their sample's


class Sharded(NamedTuple):
    parts: dict[Rank, Tensor]
    placements: PlacementInfos
    shape: tuple[int, ...]


def fresh(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def results_of(signature: Signature, arguments: Arguments, result: Any) -> Results:
    found: Results = {**dict(each_return(signature.as_tuple(result)))}
    for position in signature.returned_inputs:
        del found[position, None]
    for name, index, tensor in signature.each_tensor(arguments):
        if signature.parameters[name].mutated:
            found[item_name(name, index)] = tensor
    return found


def run_whole(op: Callable[..., Any], signature: Signature, arguments: Arguments) -> Results:
    """Call a kernel on copies of the arguments."""
    copies = signature.map_tensors(fresh, arguments)
    with torch.no_grad():
        return results_of(signature, copies, op(**copies))


def name_of(plan: Plan | None, key: Key | str) -> str:
    if isinstance(key, str):
        return key
    try:
        slot = plan.call.expanded.outputs[slot_number(plan, *key)] if plan else None
    except SpecError:  # not a tensor
        slot = None
    return slot.name if slot else item_name(f"output {key[0]}", key[1])


class Simulation:
    """`sent` counts the bytes of the first rank's collectives. `overwritten` names the inputs that
    a rank wrote to, though the op does not declare it."""

    def __init__(self, op: Callable[..., Any], plan: Plan, arguments: Arguments) -> None:
        self.op, self.plan, self.arguments = op, plan, arguments
        self.mesh, self.signature = plan.call.mesh, plan.call.signature
        self.ranks = shards.ranks_of(self.mesh)
        self.sent = 0
        self._local_calls: dict[Rank, LocalCall] = {}
        self._copies: dict[int, tuple[str, Tensor, Tensor]] = {}  # of the inputs that are just read
        generator = torch.Generator().manual_seed(SEED)
        wholes = [get_item(arguments, slot.key, slot.index) for slot in plan.call.expanded.inputs]
        for i, repeat in plan.repeats.items():
            wholes[i] = repeat_slices(wholes[i], repeat)
        self._inputs = [
            shards.scatter(whole, placements, self.mesh, generator)
            for whole, placements in zip(wholes, plan.inputs, strict=True)
        ]
        if plan.runs_body or plan.borrowed_dims:
            peers = run_ranks(self.mesh, lambda p: self._run_rank(p.rank, p), wholes[0].device)
            done, self.sent = {peer.rank: peer.result for peer in peers}, peers[0].sent
        else:
            done = {rank: self._run_rank(rank, None) for rank in self.ranks}
        self.results = {key: self._collect(key, done) for key in done[self.ranks[0]]}
        copies = self._copies.values()
        self.overwritten = sorted({name for name, old, new in copies if not is_identical(old, new)})
        del self._inputs, self._copies

    def _run_rank(self, rank: Rank, peers: Any) -> Results:
        local = dict(self.arguments)
        for slot, parts in zip(self.plan.call.expanded.inputs, self._inputs, strict=True):
            part = parts[rank]
            if self.signature.parameters[slot.key].mutated or torch.is_grad_enabled():
                tensor = part.clone()
            elif id(part) in self._copies:  # replicas share one copy, to save memory
                tensor = self._copies[id(part)][2]
            else:
                tensor = part.clone()
                self._copies[id(part)] = slot.name, part, tensor
            if not torch.is_grad_enabled():
                tensor.requires_grad_(get_item(local, slot.key, slot.index).requires_grad)
            set_item(local, slot.key, slot.index, tensor)
        self._local_calls[rank] = share = LocalCall(self.plan, rank, peers)
        return results_of(self.signature, local, share.run(self.op, dict(local)))

    def _collect(self, key: Key | str, done: dict[Rank, Results]) -> Any:
        values = {rank: results[key] for rank, results in done.items()}
        if not all(isinstance(value, Tensor) for value in values.values()):
            return list(values.values())
        if isinstance(key, str):
            i = [slot.name for slot in self.plan.call.expanded.inputs].index(key)
            return Sharded(values, self.plan.inputs[i], self.plan.call.inputs[i].shape)
        outputs = {
            r: self._local_calls[r].describe_output(*key, value) for r, value in values.items()
        }
        _, placements, shape = outputs[self.ranks[0]]
        return Sharded({rank: output.local for rank, output in outputs.items()}, placements, shape)

    def whole(self, key: Key | str) -> Any:
        found = self.results[key]
        if not isinstance(found, Sharded):
            return found[0]
        return next(shards.assemble(found.parts, found.placements, self.mesh, found.shape))

    def differences(
        self, expected: Results, judge_of: Callable[..., Difference]
    ) -> Iterator[tuple[Key | str, Difference]]:
        """Yield each result that is not the expected one, by `judge_of(key, actual, terms=)`."""
        for key, wanted in expected.items():
            judge = partial(judge_of, key)
            found = self.results.get(key, [None])
            if isinstance(found, Sharded):
                verdict = compare_shards(found, self.mesh, judge)
                found = list(found.parts.values())
            else:
                verdict = worst([judge(value) for value in found])
            if not verdict.ok and not all(is_left_out(value, wanted) for value in found):
                yield key, verdict


def worst(differences: Sequence[Difference]) -> Difference:
    return max(differences, key=lambda d: (bool(d.mismatch), d.differing, d.absolute))


def compare_shards(
    sharded: Sharded, mesh: tuple[int, ...], judge: Callable[..., Difference]
) -> Difference:
    parts, placements, shape = sharded
    try:
        terms = shards.magnitudes(parts, placements, mesh, shape)
        return worst(
            [judge(t, terms=terms) for t in shards.assemble(parts, placements, mesh, shape)]
        )
    except shards.ShapeMismatch as error:
        return Difference(0, 0, mismatch=str(error))
