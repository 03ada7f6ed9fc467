"""Find the dims of a bare op that split.

Changing the last slice of a dim shows which dims of the results follow it. That proposes which
dims belong together, and the prover decides.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..._errors import ShardingError, SpecError
from ..._notation.parser import parse
from ..._notation.pattern import item_name
from ..._notation.signature import set_item
from .advice import with_split
from .compare import gaps
from .draft_pattern import DimRef, DraftPattern, Factors, shapes_of
from .sample_call import Sample
from .trials import Trial

_MOST_TRIES = 16  # for each dim


def index_inputs(sample: Sample) -> list[str]:
    return [n for n, t in sample.tensors.items() if t.dtype in (torch.int32, torch.int64)]


def find_splits(sample: Sample) -> DraftPattern:
    """Without a reference, a dim must be one of each integer input's, which could else index it."""
    pattern_draft, shapes = DraftPattern(sample, {}, {}), shapes_of(sample)
    needed = set() if sample.under_test.reference else set(index_inputs(sample))
    sites = [DimRef(n, d) for n in sample.tensors for d, size in enumerate(shapes[n]) if size > 1]
    follows = {site: _followers(sample, site) for site in sites}
    tried: set[frozenset[DimRef]] = set()
    for seed in sorted(sites, key=lambda site: not follows[site]):
        free = {site: found for site, found in follows.items() if site not in pattern_draft.dims}
        for group in _groups(pattern_draft, seed, free) if seed in free else ():
            if group not in tried and needed <= {site.holder for site in group}:
                tried.add(group)
                if found := _with_dim(pattern_draft, group):
                    pattern_draft = found
                    break
    return pattern_draft


def _followers(sample: Sample, site: DimRef) -> set[DimRef] | None:
    """Return the results' dims that change only at their end when this dim's last slice does.

    None if nothing changes, or nothing can be told.
    """
    arguments = dict(sample.arguments)
    for name, index, tensor in sample.signature.each_tensor(sample.arguments):
        if item_name(name, index) == site.holder and tensor.is_floating_point():
            values = tensor.detach().to(torch.float64, copy=True)
            last = values.select(site.axis, -1)
            last += (1 + torch.rand(last.shape, device="cpu").to(last)) * (
                1 + values.abs().nan_to_num(0, 0).max()
            )
            set_item(
                arguments, name, index, values.to(tensor.dtype).requires_grad_(tensor.requires_grad)
            )
    other, found = sample.with_arguments(arguments), None
    for key, new in other.expected.items() if other else ():
        old = sample.expected.get(key)
        is_alike = isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape
        if is_alike and (moved := gaps(new, sample.expected[key]) > 0).any():
            ends = {DimRef(key, d) for d in range(new.ndim) if not moved.select(d, 0).any()}
            found = (found or set()) | ends
    return found


def _groups(
    pattern_draft: DraftPattern, seed: DimRef, follows: Mapping[DimRef, set[DimRef] | None]
) -> Iterator[frozenset[DimRef]]:
    """Yield the sets of dims that may be one with `seed`, the likeliest first."""
    shapes, own = shapes_of(pattern_draft.sample), follows[seed] or set()
    size = shapes[seed.holder][seed.axis]
    choices: list[Sequence[DimRef | None]] = []
    for holder, shape in shapes.items():
        if not isinstance(holder, str) or holder == seed.holder:
            continue
        sites = [DimRef(holder, d) for d, n in enumerate(shape) if n > 1 and math.gcd(n, size) > 1]
        sites = [site for site in sites if site not in pattern_draft.dims]
        equal = [site for site in sites if shape[site.axis] == size]
        packed = [s for s in sites if size % shape[s.axis] == 0 or shape[s.axis] % size == 0]
        linked = [site for site in sites if own & (follows.get(site) or set())]
        if linked:
            choices.append([site for site in linked if site in equal] or [*linked, None])
        elif holder in pattern_draft.sample.tensors:
            unknown = [site for site in packed if not follows[site] and site not in equal]
            choices.append([*equal, None, *unknown])
        else:
            choices.append([None, *packed])
    ranked = itertools.islice(itertools.product(*(enumerate(c) for c in choices)), 4096)
    for picks in sorted(ranked, key=lambda picks: sum(n for n, _ in picks))[:_MOST_TRIES]:
        yield frozenset([seed, *(site for _, site in picks if site)])


def _with_dim(pattern_draft: DraftPattern, group: frozenset[DimRef]) -> DraftPattern | None:
    """Find the finest way in which these dims split together: plain, packed, or in blocks."""
    shapes = shapes_of(pattern_draft.sample)
    size = {site: shapes[site.holder][site.axis] for site in group}
    if (results := _results_that_follow(pattern_draft.sample, size)) is None:
        return None
    if not pattern_draft.dims.keys().isdisjoint(results):
        return None
    size |= results
    seed, longest = min(group, key=lambda site: list(shapes).index(site.holder)), max(size.values())
    for blocks in (1, 2, 3):
        lead = {site: blocks if n == longest else 1 for site, n in size.items()}
        most = math.gcd(*(n // lead[site] for site, n in size.items()))
        if most < 2 or longest % blocks:
            continue
        counts, found = [n for n in range(2, min(most, 65)) if most % n == 0], None
        for count in (most, *counts):
            is_last = seed.axis == len(shapes[seed.holder]) - 1 > 0
            wanted = (
                "h"
                if blocks > 1
                else "n"
                if count < longest
                else "d" * is_last or "b" * (seed.axis == 0)
            )
            name = pattern_draft.new_name(wanted)
            dims: dict[DimRef, Factors] = {
                site: tuple(f for f in (lead[site], name, n // lead[site] // count) if f != 1)
                for site, n in size.items()
            }
            better = _proven(pattern_draft.plus(dims, {name: count}), dims, name)
            found = better or found
            if (better and count == most) or (not found and count < most):
                break
        if found:
            return found
    return None


def _results_that_follow(sample: Sample, size: Mapping[DimRef, int]) -> dict[DimRef, int] | None:
    """Run one shard, and return the results' dims that shrink as it does."""
    common = math.gcd(*size.values())
    for parts in [n for n in range(2, common + 1) if common % n == 0][:4]:
        pattern_draft = DraftPattern(
            sample, {site: ("n", n // parts) for site, n in size.items()}, {}
        )
        if shard := pattern_draft.resized({"n": 1}):
            break
    else:
        return None
    found: dict[DimRef, int] = {}
    local = shapes_of(shard)
    for key, shape in shapes_of(sample).items():
        if isinstance(key, str):
            continue
        if len(local.get(key, ())) != len(shape):
            return None
        shrunk = [d for d, n in enumerate(shape) if n != local[key][d]]
        if shrunk[1:] or any(shape[d] != parts * local[key][d] for d in shrunk):
            return None
        found |= {DimRef(key, d): shape[d] for d in shrunk}
    return found


def _proven(
    pattern_draft: DraftPattern, dims: Mapping[DimRef, Factors], name: str
) -> DraftPattern | None:
    try:
        advice = with_split(
            Trial(pattern_draft.sample, DraftPattern(pattern_draft.sample, dims, {}).form()), name
        )
    except (SpecError, ShardingError):
        return None
    if advice is None:
        return None
    pattern = parse(advice.form.pattern)
    reductions = [
        (o.label, name, word)
        for o in (*pattern.inputs, *pattern.outputs)
        for _, word in o.reductions
    ]
    return replace(
        pattern_draft,
        split=(*pattern_draft.split, name),
        reductions=(*pattern_draft.reductions, *reductions),
    )
