"""Widen a sketch from the sample's sizes to all sizes, as far as other samples bear it out."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from ..._errors import ShardingError, SpecError
from ..._notation.form import Form
from ..._notation.pattern import ANY
from .draft_pattern import DimRef, DraftPattern, Factors, shapes_of
from .findings import caught
from .sample_call import Sample
from .simulate import fresh
from .tracing import Trace
from .trials import Trial

_LONG = 10_000


def generalize_sizes(pattern_draft: DraftPattern) -> DraftPattern:
    return _with_run(_with_broadcasts(_with_names(_at_other_sizes(_for_the_kernel(pattern_draft)))))


def holds_on(form: Form, sample: Sample, with_harsher_data: bool = True) -> bool:
    try:
        trial = Trial(sample, form)
    except (SpecError, ShardingError):
        return False
    return (
        not any(trial.refute(rule, with_harsher_data) for rule in trial.rules)
        and not trial.reference_unreadable
    )


def _holds(pattern_draft: DraftPattern, sample: Sample, with_harsher_data: bool = False) -> bool:
    return holds_on(pattern_draft.form(), sample, with_harsher_data)


def _splits(pattern_draft: DraftPattern, name: str, sample: Sample) -> bool:
    """Try one split alone, so that it never falls with another."""
    return holds_on(replace(pattern_draft.form(), split=name), sample, with_harsher_data=False)


def _without(pattern_draft: DraftPattern, name: str) -> DraftPattern:
    dims = {site: factors for site, factors in pattern_draft.dims.items() if name not in factors}
    split = tuple(other for other in pattern_draft.split if other != name)
    reductions = tuple(how for how in pattern_draft.reductions if how[1] != name)
    return replace(pattern_draft, dims=dims, split=split, reductions=reductions)


def _for_the_kernel(pattern_draft: DraftPattern) -> DraftPattern:
    """A kernel may refuse shards that its formula takes. Split such a dim in blocks, or not."""
    for name in pattern_draft.split if pattern_draft.sample.under_test.reference else ():
        size = pattern_draft.sizes[name]
        blocks = [block for block in range(1, size // 2 + 1) if size % block == 0]
        tries = (_in_blocks(pattern_draft, name, block) for block in blocks)
        fitting = (tried for tried in tries if _splits(tried, name, pattern_draft.sample))
        pattern_draft = next(fitting, None) or _without(pattern_draft, name)
    return pattern_draft


def _in_blocks(pattern_draft: DraftPattern, name: str, block: int) -> DraftPattern:
    """Make one item of a dim out of so many."""
    if block == 1:
        return pattern_draft
    dims = {}
    for site, factors in pattern_draft.dims.items():
        if name in factors:
            after = factors.index(name) + 1
            dims[site] = (*factors[:after], block * math.prod(map(int, factors[after:])))
    return pattern_draft.plus(dims, {name: pattern_draft.sizes[name] // block})


def _at_other_sizes(pattern_draft: DraftPattern) -> DraftPattern:
    """Drop a split that holds by a chance of the sample's sizes."""
    for name in pattern_draft.split:
        sizes = (2 * pattern_draft.sizes[name] + 1, 2 * pattern_draft.sizes[name])
        grown = next(filter(None, (pattern_draft.resized({name: size}) for size in sizes)), None)
        if grown and not (_holds(pattern_draft, grown) and _holds_when_long(pattern_draft, name)):
            pattern_draft = _without(pattern_draft, name)
    return pattern_draft


def _holds_when_long(pattern_draft: DraftPattern, name: str) -> bool:
    """Without a reference to read, only a long dim can show a capacity or a branch on its size."""
    sample, size = pattern_draft.sample, pattern_draft.sizes[name]
    elements = sum(
        math.prod(shapes_of(sample)[h]) for h in {site.holder for site in pattern_draft.dims}
    )
    length = 2 * min(_LONG // 2, 2**20 * size // max(elements, 1))
    if (
        sample.under_test.reference
        or length <= size
        or not (long := pattern_draft.resized({name: length}))
    ):
        return True
    try:
        trial = Trial(long, replace(pattern_draft.form(), split=name))
    except (SpecError, ShardingError):
        return False
    plans = (trial.plan([rule], (2,)) for rule in trial.rules)
    return not any(trial.failures(plan) for plan in plans if plan)


def _numbers(
    pattern_draft: DraftPattern, counted: Collection[object]
) -> dict[int, dict[DimRef, Factors]]:
    """Return for each size that may vary the dims that end in it, with the factors before it."""
    found: dict[int, dict[DimRef, Factors]] = {}
    for holder, shape in shapes_of(pattern_draft.sample).items():
        is_tensor = (
            holder in pattern_draft.sample.tensors or holder in pattern_draft.sample.expected
        )
        for d, size in enumerate(shape if is_tensor else ()):
            *rest, last = pattern_draft.dims.get(DimRef(holder, d), (size,))
            if isinstance(last, int) and last > 1 and (not rest or rest[-1] in counted):
                found.setdefault(last, {})[DimRef(holder, d)] = tuple(rest)
    return found


def _branches(pattern_draft: DraftPattern, name: str) -> bool:
    """Whether the reference takes other steps on a huge dim, though not on one of twice the size.

    One that loops over the dim does both, and the larger sample has tried that.
    """
    sample, reference = pattern_draft.sample, pattern_draft.sample.under_test.reference
    if reference is None or not pattern_draft.split:
        return False
    copies = sample.signature.map_tensors(fresh, sample.under_test.on("cpu", sample.arguments))
    real, metas = Trace(reference, sample.signature, copies), sample.under_test.on("meta", copies)
    calls = (
        pattern_draft.arguments({name: pattern_draft.sizes[name] * n}, metas) for n in (1, 2, 2**20)
    )
    with caught():  # a tensor that has the dim twice may be too large even for meta
        once, twice, huge = (
            [step.name for step in Trace(reference, sample.signature, call, real).steps]
            for call in calls
        )
        return once == twice != huge
    return False


def _with_names(pattern_draft: DraftPattern) -> DraftPattern:
    """Name the sizes that may vary. Equal sizes are one dim, unless a tensor has two of them.

    A block's size is fixed, unless an argument counts the blocks.
    """
    counted = [
        f[0]
        for name in pattern_draft.size_arguments
        for f in pattern_draft.factors(name)
        if not f[1:]
    ]
    has_blocks = any(
        isinstance(f[-1], int) and f[-2] not in counted for f in pattern_draft.dims.values()
    )
    numbers, shapes = _numbers(pattern_draft, counted), shapes_of(pattern_draft.sample)
    plain = [site for sites in numbers.values() for site, rest in sites.items() if not rest]
    results = [site for site in plain if site.holder not in pattern_draft.sample.tensors]
    pattern_draft = pattern_draft.plus(dict.fromkeys(results, (ANY,)), {})
    for size, sites in numbers.items():
        own = [site for site in sites if site not in results]
        if not (inputs := [site for site in own if site.holder in pattern_draft.sample.tensors]):
            continue
        first, axis = inputs[0]
        name = pattern_draft.new_name("d" if axis == len(shapes[first]) - 1 else "b" * (axis == 0))
        named = pattern_draft.plus({site: (*sites[site], name) for site in own}, {name: size})
        grown = named.resized({name: 2 * size})
        if (has_blocks if grown is None else not _holds(named, grown)) or _branches(named, name):
            continue
        if len({site.holder for site in inputs}) < len(inputs) and not any(sites.values()):
            for site in inputs:
                pattern_draft = pattern_draft.plus(
                    {site: (name := pattern_draft.new_name(),)}, {name: size}
                )
            continue
        after = shapes_of(grown) if grown else {}
        follow = [s for s in results if after.get(s.holder, ())[s.axis :][:1] == (2 * size,)]
        pattern_draft = named.plus({site: (name,) for site in follow if site in sites}, {})
    return pattern_draft


def _with_broadcasts(pattern_draft: DraftPattern) -> DraftPattern:
    """A dim of 1 may take the size of the dim that faces it in the tensor with the most dims."""
    tensors = pattern_draft.sample.tensors
    widest = pattern_draft.factors(
        max(tensors, key=lambda n: (tensors[n].ndim, tensors[n].numel()))
    )
    ones: dict[str, dict[DimRef, Factors]] = {}
    for name, tensor in tensors.items():
        for d, facing in enumerate(widest[len(widest) - tensor.ndim :]):
            if tensor.shape[d] == 1 and facing[0] in pattern_draft.split and not facing[1:]:
                ones.setdefault(str(facing[0]), {})[DimRef(name, d)] = (f"#{facing[0]}",)
    for dims in ones.values():
        wider = pattern_draft.plus(dims, {})
        if (full := wider.resized({})) is None or not _holds(wider, full, with_harsher_data=True):
            continue
        mixed = (
            pattern_draft.plus({site: dims[site]}, {}).resized({}) for site in dims if len(dims) > 1
        )
        if all(sample is None or _holds(wider, sample) for sample in mixed):
            pattern_draft = wider
    return pattern_draft


def _runs(pattern_draft: DraftPattern) -> Iterator[tuple[str, ...]]:
    """Yield the split dims that lead every tensor that has one of them, the longest row first."""
    holders = [*dict.fromkeys(site.holder for site in pattern_draft.dims)]
    shapes = [pattern_draft.factors(holder) for holder in holders]
    first = pattern_draft.factors(next(iter(pattern_draft.sample.tensors)))
    for length in range(len(first), 0, -1):
        names = tuple(str(factors[0]) for factors in first[:length])
        words = [
            {(label, w) for label, dim, w in pattern_draft.reductions if dim == name}
            for name in names
        ]
        having = [s for s in shapes if any(str(f).lstrip("#") in names for dim in s for f in dim)]
        leads = all(shape[:length] == [(name,) for name in names] for shape in having)
        if leads and set(names) <= set(pattern_draft.split) and all(w == words[0] for w in words):
            yield names


def _with_run(pattern_draft: DraftPattern) -> DraftPattern:
    for names in _runs(pattern_draft):
        name, *rest = names
        dims = {
            s: (f"*{name}",) * (f == (name,))
            for s, f in pattern_draft.dims.items()
            if f[0] in names
        }
        run = replace(
            pattern_draft.plus(dims, {f"*{name}": ()}),
            split=tuple(other for other in pattern_draft.split if other not in rest),
            reductions=tuple(how for how in pattern_draft.reductions if how[1] not in rest),
        )
        more = run.resized({f"*{name}": (4, *(2 + n % 2 for n in range(len(names))))})
        if more is None or not _holds(run, more, with_harsher_data=True):
            continue
        fewer = (run.resized({f"*{name}": (5, 4, 3, 2)[:n]}) for n in range(len(names)))
        if all(sample is None or _holds(run, sample) for sample in fewer):
            return run
    return pattern_draft
