"""Plans for an op with `sequence=`, such as attention. docs/attention.md explains them.

Beyond an ordinary plan, such a one puts the first output and the gradients back where a sharded
sequence was, may repeat the key heads, and keeps every rank at work before it counts bytes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from .._errors import ShardingError
from .._notation.binding import Factors, bind, size_of, surely
from .._notation.rules import HEAD_TAIL, REPLICATE, Place, Places, Rule
from .._notation.signature import TensorInfo, put
from .call import GlobalCall
from .plan import Plan, Transfer
from .routes import route, step_bytes


class Repeat(NamedTuple):
    """Each slice of `width` along `axis` of an input stands `times` times in a row."""

    axis: int
    width: int
    times: int


def _along_sequence(call: GlobalCall, dims: Sequence[Factors], place: Place) -> bool:
    return place.kind == "S" and dims[place.dim] in [(name,) for name in call.form.sequence.split()]


def sequence_cuts(call: GlobalCall, least: int = 2) -> list[int]:
    """Return the mesh dims, of `least` ranks or more, that shard the first input's sequence."""
    dims, places = call.binding.factors[0], call.places[0]
    return [
        m
        for m, place in enumerate(places)
        if call.mesh[m] >= least and _along_sequence(call, dims, place)
    ]


def balanced(call: GlobalCall) -> GlobalCall:
    """Take the shards of the sequence for those of torch's head-tail balancer."""
    if not (cuts := sequence_cuts(call)):
        return call
    m, places = cuts[0], []
    for slot, info, dims, given in zip(
        call.expanded.inputs, call.inputs, call.binding.factors, call.places, strict=True
    ):
        if _along_sequence(call, dims, place := given[m]):
            is_alone = place.blocks == 1 and sum(p.dim == place.dim for p in given) == 1
            if not (is_alone and surely(info.shape[place.dim] % (2 * call.mesh[m]) == 0)):
                raise ShardingError(
                    f"{call.signature.name}: torch's head-tail balancer is "
                    f"on, but '{slot.name}' is not cut in {2 * call.mesh[m]} equal chunks by one "
                    "mesh dim. Pad the sequence, or turn the balancer off."
                )
            given = (*given[:m], place._replace(blocks=HEAD_TAIL), *given[m + 1 :])
        places.append(given)
    return replace(call, places=tuple(places))


class ContextPlan(Plan):
    """`call` has the repeated inputs, in the places from which they are repeated."""

    def __init__(
        self, given: GlobalCall, call: GlobalCall, repeats: dict[int, Repeat], rules: Sequence[Rule]
    ) -> None:
        super().__init__(call, rules)
        self.given, self.repeats, self.homes = given, repeats, sequence_cuts(call)
        final = []
        for n, (slot, places) in enumerate(zip(call.expanded.outputs, self.outputs, strict=True)):
            i = 0 if n == 0 and slot.source is None else slot.source
            for m in sequence_cuts(call, least=1) if i is not None else ():
                if _along_sequence(
                    call, call.binding.factors[i or 0], came := call.places[i or 0][m]
                ):
                    axis = slot.dims.index(call.binding.factors[i or 0][came.dim])
                    places = (*places[:m], came._replace(dim=axis), *places[m + 1 :])
            final.append(places)
        self.final = tuple(final)

    @cached_property
    def idle(self) -> int:  # type: ignore[override]
        return sum(
            ranks > 1 and came != REPLICATE and (rule.dim is None or self.leaves_empty(rule.dim))
            for ranks, came, rule in zip(
                self.call.mesh, self.call.places[0], self.rules, strict=True
            )
        )

    @cached_property
    def moves(self) -> list[Transfer]:
        given, call, found = self.given, self.call, []

        def add(name: str, info: TensorInfo, source: Places, target: Places) -> None:
            for step in route(source, target, call.mesh, info.shape):
                if step.communicates:
                    size = step_bytes(step, info.shape, info.dtype.itemsize, call.mesh)
                    found.append(Transfer(name, step.kind, step.mesh_dim, size))

        for i, slot in enumerate(call.expanded.inputs):
            add(slot.name, given.inputs[i], given.places[i], call.places[i])
            add(slot.name, call.inputs[i], call.places[i], self.inputs[i])
        for slot, places, final in zip(
            call.expanded.outputs, self.outputs, self.final, strict=True
        ):
            if places != final:
                shape = tuple(call.shape(slot, call.binding.sizes))
                add(
                    slot.name, TensorInfo(shape, call.inputs[slot.source or 0].dtype), places, final
                )
        return found

    @property
    def debt(self) -> int:
        """The gradients go each way back. What was gathered is gathered again, too."""
        learns = self.homes and any(x.requires_grad for x in self.call.inputs)
        is_forward = all(slot.source is None for slot in self.call.expanded.outputs)
        back = (t.bytes * (1 + (t.collective == "all-gather")) for t in self.moves)
        return super().debt + (sum(back) if learns and is_forward else 0)

    @cached_property
    def is_staged(self) -> bool:
        """Whether a forward call has inputs to move, or an order to keep, for its backward pass."""
        if any(slot.source is not None for slot in self.call.expanded.outputs):
            return False
        is_balanced = any(place.blocks == HEAD_TAIL for place in self.call.places[0])
        return (
            bool(self.repeats)
            or is_balanced
            or any(
                self.kept(i) != places and any(s.communicates for s in self.routes[i])
                for i, places in enumerate(self.call.places)
            )
        )

    def kept(self, i: int) -> Places:
        """Return the places in which an input waits for the backward pass: all but gathered."""
        places, dims = self.inputs[i], self.call.binding.factors[i]
        for step in reversed(self.routes[i]):
            was = step.before[step.mesh_dim]
            if step.kind != "all-gather" or not _along_sequence(self.call, dims, was):
                break
            places = step.before
        return places

    def _is_an_inputs_order(self, dim: str) -> bool:
        """A sequence may also be traded for a dim that later mesh dims have cut already."""
        later, is_nested = 1, dim not in self.call.form.sequence.split()
        for m in reversed(self.cuts[dim]):
            is_nested &= self.blocks[dim, m] == (later if m in self.homes else 1)
            later *= self.call.mesh[m]
        is_plain = all(self.blocks[dim, m] == 1 for m in self.cuts[dim])
        if is_nested and not is_plain and surely(self.call.binding.sizes[dim] % later == 0):
            return all(
                p.blocks in (1, self.blocks[dim, m])
                for m in self.cuts[dim]
                for p in self.rules[m].inputs
            )
        return super()._is_an_inputs_order(dim)


def options(call: GlobalCall, usual: Sequence[Sequence[Rule]]) -> list[list[Rule]]:
    """The sequence splits only where it came split. There, others may split within later cuts."""
    homes, sequence, found = sequence_cuts(call), call.form.sequence.split()[0], []
    for m, rules in enumerate(usual):
        own = [rule for rule in rules if rule.dim != sequence or m in homes or call.mesh[m] == 1]
        others = [rule for rule in own if rule.dim not in (None, sequence) and rule.blocks == 1]
        counts = sorted(_products(call.mesh[m + 1 :]) - {1}) if m in homes else []
        found.append(own + [rule.strided(count) for count in counts for rule in others])
    return found


def _products(sizes: Sequence[int]) -> set[int]:
    return {math.prod(chosen) for chosen in itertools.product(*({1, size} for size in sizes))}


def variants(call: GlobalCall) -> Iterator[tuple[Callable[[Sequence[Rule]], Plan], GlobalCall]]:
    """Yield a maker of plans and its call: as it is, then with each useful number of repeats.

    Where `(n g)` splits by both factors, a tensor that has only `n` is shared by the `g` of a
    group. Its slices may then be repeated, which makes more and smaller groups.
    """
    yield partial(ContextPlan, call, call, {}), call
    expanded, sizes = call.expanded, call.binding.sizes
    if len(expanded.leaders) != 2 or any(slot.source is not None for slot in expanded.outputs):
        return
    n, g = expanded.leaders
    groups, members = int(sizes[n]), int(sizes[g])
    ranks = _products(
        [size for size, p in zip(call.mesh, call.places[0], strict=True) if p != REPLICATE]
    )
    needed = {math.lcm(groups, count) // groups for count in ranks} if groups > 1 else set()
    for times in sorted({members if members % r else r for r in needed} - {1}):
        arguments, places, repeats = dict(call.arguments), list(call.places), {}
        for i, (slot, info) in enumerate(zip(expanded.inputs, call.inputs, strict=True)):
            for d, dim in enumerate(call.binding.factors[i]):
                if dim[:1] == (n,) and g not in dim:
                    repeats[i] = Repeat(d, size_of(dim[1:], sizes) or 1, times)
                    shape = (*info.shape[:d], info.shape[d] * times, *info.shape[d + 1 :])
                    put(arguments, slot.key, slot.index, replace(info, shape=shape))
                    places[i] = _in_whole_slices(places[i], d, groups, call.mesh)
        repeated = replace(
            call,
            binding=bind(expanded.checked, arguments),
            arguments=arguments,
            places=tuple(places),
        )
        yield partial(ContextPlan, call, repeated, repeats), repeated


def _in_whole_slices(places: Places, axis: int, slices: int, mesh: Sequence[int]) -> Places:
    """A rank can repeat its own slices only if each has equally many, and whole ones."""
    cuts = [(place, ranks) for place, ranks in zip(places, mesh, strict=True) if place.dim == axis]
    if all(place.blocks == 1 for place, _ in cuts) and slices % math.prod(n for _, n in cuts) == 0:
        return places
    return tuple(REPLICATE if place.dim == axis else place for place in places)
