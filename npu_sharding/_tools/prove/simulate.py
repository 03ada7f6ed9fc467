"""Run a plan on all of its ranks in one process, through the code that real ranks run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._errors import SpecError
from ..._notation.pattern import item_name
from ..._notation.rules import Places
from ..._notation.signature import Arguments, Signature, get, put
from ..._planning.plan import Plan
from ..._planning.routes import all_reduce_bytes
from ..._runtime.rank import RankRun, slot_number
from . import shards
from .compare import Difference, Key, compare, each_return, is_left_out, tolerance_for
from .shards import Rank

Results = dict[Key | str, Any]  # the returns, and the inputs that the op writes to


class Sharded(NamedTuple):
    parts: dict[Rank, Tensor]
    places: Places
    shape: tuple[int, ...]


class _Waiting(BaseException):
    """A rank has reached a collective. It starts again once the result is known."""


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
    def __init__(self, op: Callable[..., Any], plan: Plan, arguments: Arguments) -> None:
        self.op, self.plan, self.arguments = op, plan, arguments
        self.mesh, self.signature = plan.call.mesh, plan.call.signature
        self.ranks = shards.ranks_of(self.mesh)
        self.body_bytes = 0
        self._reduced: list[dict[Rank, Tensor]] = []
        self._offered: dict[Rank, tuple[Tensor, str, int]] = {}
        self._shares: dict[Rank, RankRun] = {}
        generator = torch.Generator().manual_seed(0)
        self._inputs = [
            shards.scatter(get(arguments, slot.key, slot.index), places, self.mesh, generator)
            for slot, places in zip(plan.call.expanded.inputs, plan.inputs, strict=True)
        ]
        self.results = self._run()

    def _run(self) -> Results:
        while True:
            self._offered, done = {}, {}
            for rank in self.ranks:
                try:
                    done[rank] = self._run_rank(rank)
                except _Waiting:
                    continue
            if not self._offered:
                return {key: self._collect(key, done) for key in done[self.ranks[0]]}
            if done or len({offer[1:] for offer in self._offered.values()}) > 1:
                raise SpecError("the ranks of its body make different collectives, and would hang")
            self._finish_collective()

    def _run_rank(self, rank: Rank) -> Results:
        known = iter(self._reduced)

        def all_reduce(tensor: Tensor, op: str, m: int) -> Tensor:
            if (result := next(known, None)) is None:
                self._offered[rank] = tensor, op, m
                raise _Waiting
            return result[rank].clone()

        peers: Any = SimpleNamespace(
            all_reduce=all_reduce, all_gather=lambda tensor, m: all_reduce(tensor, "gather", m)
        )
        local = dict(self.arguments)
        for slot, parts in zip(self.plan.call.expanded.inputs, self._inputs, strict=True):
            tensor = parts[rank].clone()
            if not torch.is_grad_enabled():
                tensor.requires_grad_(get(local, slot.key, slot.index).requires_grad)
            put(local, slot.key, slot.index, tensor)
        self._shares[rank] = share = RankRun(self.plan, rank, peers)
        return results_of(self.signature, local, share.run(self.op, dict(local)))

    def _finish_collective(self) -> None:
        first, op, m = self._offered[self.ranks[0]]
        self.body_bytes += (op != "gather") * all_reduce_bytes(
            first.numel() * torch.float32.itemsize, self.mesh[m]
        )
        groups = {r: [(*r[:m], i, *r[m + 1 :]) for i in range(self.mesh[m])] for r in self.ranks}
        self._reduced.append(
            {
                r: shards.reduce([self._offered[p][0] for p in peers], op)
                for r, peers in groups.items()
            }
        )

    def _collect(self, key: Key | str, done: dict[Rank, Results]) -> Any:
        values = {rank: results[key] for rank, results in done.items()}
        if not all(isinstance(value, Tensor) for value in values.values()):
            return list(values.values())
        if isinstance(key, str):
            i = [slot.name for slot in self.plan.call.expanded.inputs].index(key)
            return Sharded(values, self.plan.inputs[i], self.plan.call.inputs[i].shape)
        outputs = {r: self._shares[r].settle(*key, value) for r, value in values.items()}
        _, places, shape = outputs[self.ranks[0]]
        return Sharded({rank: output.local for rank, output in outputs.items()}, places, shape)

    def whole(self, key: Key | str) -> Any:
        found = self.results[key]
        if not isinstance(found, Sharded):
            return found[0]
        return next(shards.assemble(found.parts, found.places, self.mesh, found.shape))

    def differences(self, expected: Results) -> Iterator[tuple[Key | str, Difference]]:
        """Yield each result that is not the expected one."""
        inputs = [tensor for _, _, tensor in self.signature.each_tensor(self.arguments)]
        for key, wanted in expected.items():
            judge = partial(compare, expected=wanted, rtol=tolerance_for([*inputs, wanted]))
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
    parts, places, shape = sharded
    try:
        terms = shards.magnitudes(parts, places, mesh, shape)
        return worst([judge(t, terms=terms) for t in shards.assemble(parts, places, mesh, shape)])
    except shards.Misshapen as error:
        return Difference(0, 0, mismatch=str(error))
