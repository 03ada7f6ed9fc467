"""Widen a sketch from the sample's sizes to all sizes, as far as other samples bear it out."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from ..._errors import ShardingError, SpecError
from ..._notation.form import Form
from ..._notation.pattern import ANY
from .draft_pattern import Factors, Site, Sketch, shapes_of
from .findings import caught
from .sample_call import Sample
from .simulate import fresh
from .tracing import Trace
from .trials import Trial

_LONG = 10_000


def widened(sketch: Sketch) -> Sketch:
    return _with_run(_with_broadcasts(_with_names(_at_other_sizes(_for_the_kernel(sketch)))))


def holds_on(form: Form, sample: Sample, is_harsh: bool = True) -> bool:
    try:
        trial = Trial(sample, form)
    except (SpecError, ShardingError):
        return False
    return not any(trial.refute(rule, is_harsh) for rule in trial.rules) and not trial.unwitnessed


def _holds(sketch: Sketch, sample: Sample, is_harsh: bool = False) -> bool:
    return holds_on(sketch.form(), sample, is_harsh)


def _splits(sketch: Sketch, name: str, sample: Sample) -> bool:
    """Try one split alone, so that it never falls with another."""
    return holds_on(replace(sketch.form(), split=name), sample, is_harsh=False)


def _without(sketch: Sketch, name: str) -> Sketch:
    dims = {site: factors for site, factors in sketch.dims.items() if name not in factors}
    split = tuple(other for other in sketch.split if other != name)
    reductions = tuple(how for how in sketch.reductions if how[1] != name)
    return replace(sketch, dims=dims, split=split, reductions=reductions)


def _for_the_kernel(sketch: Sketch) -> Sketch:
    """A kernel may refuse shards that its formula takes. Split such a dim in blocks, or not."""
    for name in sketch.split if sketch.sample.subject.reference else ():
        size = sketch.sizes[name]
        blocks = [block for block in range(1, size // 2 + 1) if size % block == 0]
        tries = (_in_blocks(sketch, name, block) for block in blocks)
        fitting = (tried for tried in tries if _splits(tried, name, sketch.sample))
        sketch = next(fitting, None) or _without(sketch, name)
    return sketch


def _in_blocks(sketch: Sketch, name: str, block: int) -> Sketch:
    """Make one item of a dim out of so many."""
    if block == 1:
        return sketch
    dims = {}
    for site, factors in sketch.dims.items():
        if name in factors:
            after = factors.index(name) + 1
            dims[site] = (*factors[:after], block * math.prod(map(int, factors[after:])))
    return sketch.plus(dims, {name: sketch.sizes[name] // block})


def _at_other_sizes(sketch: Sketch) -> Sketch:
    """Drop a split that holds by a chance of the sample's sizes."""
    for name in sketch.split:
        sizes = (2 * sketch.sizes[name] + 1, 2 * sketch.sizes[name])
        grown = next(filter(None, (sketch.resized({name: size}) for size in sizes)), None)
        if grown and not (_holds(sketch, grown) and _holds_when_long(sketch, name)):
            sketch = _without(sketch, name)
    return sketch


def _holds_when_long(sketch: Sketch, name: str) -> bool:
    """Without a reference to read, only a long dim can show a capacity or a branch on its size."""
    sample, size = sketch.sample, sketch.sizes[name]
    elements = sum(math.prod(shapes_of(sample)[h]) for h in {site.holder for site in sketch.dims})
    length = 2 * min(_LONG // 2, 2**20 * size // max(elements, 1))
    if sample.subject.reference or length <= size or not (long := sketch.resized({name: length})):
        return True
    try:
        trial = Trial(long, replace(sketch.form(), split=name))
    except (SpecError, ShardingError):
        return False
    plans = (trial.plan([rule], (2,)) for rule in trial.rules)
    return not any(trial.failures(plan) for plan in plans if plan)


def _numbers(sketch: Sketch, counted: Collection[object]) -> dict[int, dict[Site, Factors]]:
    """Return for each size that may vary the dims that end in it, with the factors before it."""
    found: dict[int, dict[Site, Factors]] = {}
    for holder, shape in shapes_of(sketch.sample).items():
        is_tensor = holder in sketch.sample.tensors or holder in sketch.sample.expected
        for d, size in enumerate(shape if is_tensor else ()):
            *rest, last = sketch.dims.get(Site(holder, d), (size,))
            if isinstance(last, int) and last > 1 and (not rest or rest[-1] in counted):
                found.setdefault(last, {})[Site(holder, d)] = tuple(rest)
    return found


def _branches(sketch: Sketch, name: str) -> bool:
    """Whether the reference takes other steps on a huge dim, though not on one of twice the size.

    One that loops over the dim does both, and the larger sample has tried that.
    """
    sample, reference = sketch.sample, sketch.sample.subject.reference
    if reference is None or not sketch.split:
        return False
    copies = sample.signature.map_tensors(fresh, sample.subject.on("cpu", sample.arguments))
    real, metas = Trace(reference, sample.signature, copies), sample.subject.on("meta", copies)
    calls = (sketch.arguments({name: sketch.sizes[name] * n}, metas) for n in (1, 2, 2**20))
    with caught():  # a tensor that has the dim twice may be too large even for meta
        once, twice, huge = (
            [step.name for step in Trace(reference, sample.signature, call, real).steps]
            for call in calls
        )
        return once == twice != huge
    return False


def _with_names(sketch: Sketch) -> Sketch:
    """Name the sizes that may vary. Equal sizes are one dim, unless a tensor has two of them.

    A block's size is fixed, unless an argument counts the blocks.
    """
    counted = [f[0] for name in sketch.size_arguments for f in sketch.factors(name) if not f[1:]]
    has_blocks = any(isinstance(f[-1], int) and f[-2] not in counted for f in sketch.dims.values())
    numbers, shapes = _numbers(sketch, counted), shapes_of(sketch.sample)
    plain = [site for sites in numbers.values() for site, rest in sites.items() if not rest]
    results = [site for site in plain if site.holder not in sketch.sample.tensors]
    sketch = sketch.plus(dict.fromkeys(results, (ANY,)), {})
    for size, sites in numbers.items():
        own = [site for site in sites if site not in results]
        if not (inputs := [site for site in own if site.holder in sketch.sample.tensors]):
            continue
        first, axis = inputs[0]
        name = sketch.new_name("d" if axis == len(shapes[first]) - 1 else "b" * (axis == 0))
        named = sketch.plus({site: (*sites[site], name) for site in own}, {name: size})
        grown = named.resized({name: 2 * size})
        if (has_blocks if grown is None else not _holds(named, grown)) or _branches(named, name):
            continue
        if len({site.holder for site in inputs}) < len(inputs) and not any(sites.values()):
            for site in inputs:
                sketch = sketch.plus({site: (name := sketch.new_name(),)}, {name: size})
            continue
        after = shapes_of(grown) if grown else {}
        follow = [s for s in results if after.get(s.holder, ())[s.axis :][:1] == (2 * size,)]
        sketch = named.plus({site: (name,) for site in follow if site in sites}, {})
    return sketch


def _with_broadcasts(sketch: Sketch) -> Sketch:
    """A dim of 1 may take the size of the dim that faces it in the tensor with the most dims."""
    tensors = sketch.sample.tensors
    widest = sketch.factors(max(tensors, key=lambda n: (tensors[n].ndim, tensors[n].numel())))
    ones: dict[str, dict[Site, Factors]] = {}
    for name, tensor in tensors.items():
        for d, facing in enumerate(widest[len(widest) - tensor.ndim :]):
            if tensor.shape[d] == 1 and facing[0] in sketch.split and not facing[1:]:
                ones.setdefault(str(facing[0]), {})[Site(name, d)] = (f"#{facing[0]}",)
    for dims in ones.values():
        wider = sketch.plus(dims, {})
        if (full := wider.resized({})) is None or not _holds(wider, full, is_harsh=True):
            continue
        mixed = (sketch.plus({site: dims[site]}, {}).resized({}) for site in dims if len(dims) > 1)
        if all(sample is None or _holds(wider, sample) for sample in mixed):
            sketch = wider
    return sketch


def _runs(sketch: Sketch) -> Iterator[tuple[str, ...]]:
    """Yield the split dims that lead every tensor that has one of them, the longest row first."""
    holders = [*dict.fromkeys(site.holder for site in sketch.dims)]
    shapes = [sketch.factors(holder) for holder in holders]
    first = sketch.factors(next(iter(sketch.sample.tensors)))
    for length in range(len(first), 0, -1):
        names = tuple(str(factors[0]) for factors in first[:length])
        words = [
            {(label, w) for label, dim, w in sketch.reductions if dim == name} for name in names
        ]
        having = [s for s in shapes if any(str(f).lstrip("#") in names for dim in s for f in dim)]
        leads = all(shape[:length] == [(name,) for name in names] for shape in having)
        if leads and set(names) <= set(sketch.split) and all(w == words[0] for w in words):
            yield names


def _with_run(sketch: Sketch) -> Sketch:
    for names in _runs(sketch):
        name, *rest = names
        dims = {s: (f"*{name}",) * (f == (name,)) for s, f in sketch.dims.items() if f[0] in names}
        run = replace(
            sketch.plus(dims, {f"*{name}": ()}),
            split=tuple(other for other in sketch.split if other not in rest),
            reductions=tuple(how for how in sketch.reductions if how[1] not in rest),
        )
        more = run.resized({f"*{name}": (4, *(2 + n % 2 for n in range(len(names))))})
        if more is None or not _holds(run, more, is_harsh=True):
            continue
        fewer = (run.resized({f"*{name}": (5, 4, 3, 2)[:n]}) for n in range(len(names)))
        if all(sample is None or _holds(run, sample) for sample in fewer):
            return run
    return sketch
