"""Find the dims that split, for an op that has no spec.

Changing the last slice of an input's dim shows which dims of the results follow it. Input dims that
the same result dims follow are likely one dim of the pattern. That only proposes candidates: a
candidate is kept if its rule passes the tests of `Trial`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..._errors import ShardingError, SpecError
from ..._notation.expansion import Factors
from ..._notation.parser import parse
from ..._notation.pattern import item_name
from ..._notation.signature import set_item
from .advice import try_split
from .compare import abs_differences, abs_values, compare
from .draft_pattern import DimRef, DraftPattern, Reduction, shapes_of
from .sample_call import Sample
from .trials import Trial

#: For each input dim, so many groups of dims are ranked, and so many of the best are tried.
_MAX_GROUPS_RANKED = 4096
_MAX_GROUPS_TRIED = 16
#: A dim that does not split anywhere is tried in at most so many blocks.
MAX_BLOCKS_TRIED = 64


def index_inputs(sample: Sample) -> list[str]:
    """Return the names of the inputs whose dtype can hold indices."""
    return [name for name, t in sample.tensors.items() if t.dtype in (torch.int32, torch.int64)]


def find_splits(pattern: DraftPattern) -> DraftPattern:
    """Name those of a pattern's unnamed dims that split. The others keep the sample's sizes."""
    sample = pattern.sample
    shapes = shapes_of(sample)
    # An integer input may index a dim that it does not have, and the sample's values may not show
    # it. So without a reference, only dims that all such inputs have are split.
    must_have_dim = set() if sample.under_test.reference else set(index_inputs(sample))
    input_dims = [
        DimRef(name, dim)
        for name in sample.tensors
        for dim, size in enumerate(shapes[name])
        if size > 1
    ]
    followers = {ref: _result_dims_that_follow(sample, ref) for ref in input_dims}

    tried: set[frozenset[DimRef]] = set()
    # Dims that some result follows go first.
    for start in sorted(input_dims, key=lambda ref: not followers[ref]):
        if start in pattern.dims:
            continue
        for group in _candidate_groups(pattern, start, followers):
            if group in tried or not must_have_dim <= {ref.owner for ref in group}:
                continue
            tried.add(group)
            extended = _with_split_dim(pattern, group)
            if extended is not None:
                pattern = extended
                break
    return pattern


def _result_dims_that_follow(sample: Sample, ref: DimRef) -> set[DimRef]:
    """Change the last slice of an input's dim, and return the result dims that keep their first.

    Only results that change at all count. So the set is empty for an input that is not a float,
    which is left as it is.
    """
    arguments = dict(sample.arguments)
    for name, index, tensor in sample.signature.each_tensor(sample.arguments):
        if item_name(name, index) == ref.owner and tensor.is_floating_point():
            set_item(arguments, name, index, _with_last_slice_raised(tensor, ref.dim))
    changed = sample.with_arguments(arguments)
    if changed is None:
        return set()

    followers = set()
    for key, new in changed.expected.items():
        old = sample.expected.get(key)
        if not (isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape):
            continue
        moved = abs_differences(new, old) > 0
        if not moved.any():
            continue
        for dim in range(new.ndim):
            if not moved.select(dim, 0).any():
                followers.add(DimRef(key, dim))
    return followers


def _with_last_slice_raised(tensor: Tensor, dim: int) -> Tensor:
    """Add more than the tensor's largest magnitude to its last slice, so that a result shows it."""
    values = tensor.detach().to(torch.float64, copy=True)
    largest = values.abs().nan_to_num(nan=0, posinf=0).max()
    last = values.select(dim, -1)
    last += (1 + torch.rand(last.shape, device="cpu").to(last)) * (1 + largest)
    return values.to(tensor.dtype).requires_grad_(tensor.requires_grad)


def _candidate_groups(
    pattern: DraftPattern, start: DimRef, followers: Mapping[DimRef, set[DimRef]]
) -> Iterator[frozenset[DimRef]]:
    """Yield sets of dims that may split together with `start`, the likeliest first.

    A set has at most one dim of each argument.
    """
    choices = [
        _candidate_dims(pattern, start, owner, followers)
        for owner in shapes_of(pattern.sample)
        if isinstance(owner, str) and owner != start.owner
    ]
    # A combination is a position in each list of choices. Those near the lists' heads are likelier.
    all_combinations = itertools.product(*(range(len(choice)) for choice in choices))
    combinations = sorted(itertools.islice(all_combinations, _MAX_GROUPS_RANKED), key=sum)
    for positions in combinations[:_MAX_GROUPS_TRIED]:
        chosen = [choice[i] for choice, i in zip(choices, positions, strict=True)]
        yield frozenset([start, *(ref for ref in chosen if ref is not None)])


def _candidate_dims(
    pattern: DraftPattern, start: DimRef, owner: str, followers: Mapping[DimRef, set[DimRef]]
) -> list[DimRef | None]:
    """Return the dims of one argument that may split with `start`, the likeliest first.

    None stands for the choice that the argument stays whole.
    """
    shapes = shapes_of(pattern.sample)
    start_size = shapes[start.owner][start.dim]
    same_size = []
    packed = []  # one of the two sizes is a multiple of the other
    linked = []  # a result dim follows both
    for dim, size in enumerate(shapes[owner]):
        ref = DimRef(owner, dim)
        if size < 2 or math.gcd(size, start_size) == 1 or ref in pattern.dims:
            continue
        if size == start_size:
            same_size.append(ref)
        if start_size % size == 0 or size % start_size == 0:
            packed.append(ref)
        if followers[start] & followers.get(ref, set()):
            linked.append(ref)

    if linked:
        best: list[DimRef | None] = [ref for ref in linked if ref in same_size]
        return best or [*linked, None]
    if owner in pattern.sample.tensors:
        without_followers = [ref for ref in packed if not followers[ref] and ref not in same_size]
        return [*same_size, None, *without_followers]
    return [None, *packed]  # an int argument, which most often is no size


def _with_split_dim(pattern: DraftPattern, group: frozenset[DimRef]) -> DraftPattern | None:
    """Give a group of dims a name that splits, as finely as possible. Return None if none does.

    Each dim is written as `(parts name block)`, without the factors that are 1. `parts` is 2 for
    the two halves of a GLU's input, or 3 for a packed QKV. A block is never split.
    """
    shapes = shapes_of(pattern.sample)
    sizes = {ref: shapes[ref.owner][ref.dim] for ref in group}
    output_sizes = _output_dims_that_shrink(pattern.sample, sizes)
    if output_sizes is None or any(ref in pattern.dims for ref in output_sizes):
        return None
    sizes |= output_sizes

    owners = list(shapes)
    first = min(group, key=lambda ref: owners.index(ref.owner))
    for parts in (1, 2, 3):
        if max(sizes.values()) % parts != 0:
            continue
        extended = _finest_split(pattern, sizes, first, parts)
        if extended is not None:
            return extended
    return None


def _finest_split(
    pattern: DraftPattern, sizes: Mapping[DimRef, int], first: DimRef, parts: int
) -> DraftPattern | None:
    """Find the most blocks into which these dims split, if the longest have so many `parts`."""
    longest = max(sizes.values())
    parts_of = {ref: parts if size == longest else 1 for ref, size in sizes.items()}
    most_blocks = math.gcd(*(size // parts_of[ref] for ref, size in sizes.items()))
    if most_blocks < 2:
        return None

    def try_blocks(num_blocks: int) -> DraftPattern | None:
        name = pattern.new_name(_preferred_name(pattern, first, parts, num_blocks < longest))
        dims: dict[DimRef, Factors] = {}
        for ref, size in sizes.items():
            factors = (parts_of[ref], name, size // parts_of[ref] // num_blocks)
            dims[ref] = tuple(factor for factor in factors if factor != 1)
        return if_it_splits(pattern.with_dims(dims, {name: num_blocks}), dims, name)

    finest = try_blocks(most_blocks)
    if finest is not None:
        return finest
    for num_blocks in range(2, min(most_blocks, MAX_BLOCKS_TRIED + 1)):
        if most_blocks % num_blocks != 0:
            continue
        finer = try_blocks(num_blocks)
        if finer is not None:
            finest = finer
        elif finest is None:  # not even the largest blocks split
            break
    return finest


def _preferred_name(pattern: DraftPattern, first: DimRef, parts: int, has_blocks: bool) -> str:
    """Return the name that a person would give the dim, or "" if any will do."""
    if parts > 1:
        return "h"
    if has_blocks:
        return "n"
    if first.dim == 0:
        return "b"
    if first.dim == len(shapes_of(pattern.sample)[first.owner]) - 1:
        return "d"
    return ""


def _output_dims_that_shrink(
    sample: Sample, sizes: Mapping[DimRef, int]
) -> dict[DimRef, int] | None:
    """Run the op with these dims shortened. Return the full size of each output dim that shrinks.

    Return None if the op refuses that, or if an output does not shrink as a shard would.
    """
    common_divisor = math.gcd(*sizes.values())
    divisors = [n for n in range(2, common_divisor + 1) if common_divisor % n == 0]
    for num_shards in divisors[:4]:
        dims = {ref: ("n", size // num_shards) for ref, size in sizes.items()}
        shard = DraftPattern(sample, dims, {}).resized({"n": 1})
        if shard is not None:
            break
    else:
        return None

    output_sizes = {}
    local_shapes = shapes_of(shard)
    for key, shape in shapes_of(sample).items():
        if isinstance(key, str):
            continue
        local_shape = local_shapes.get(key, ())
        if len(local_shape) != len(shape):
            return None
        shrunk = [dim for dim, size in enumerate(shape) if size != local_shape[dim]]
        if len(shrunk) > 1:
            return None
        for dim in shrunk:
            if shape[dim] != num_shards * local_shape[dim]:
                return None
            output_sizes[DimRef(key, dim)] = shape[dim]
    return output_sizes


def if_it_splits(
    pattern: DraftPattern, dims: Mapping[DimRef, Factors], name: str
) -> DraftPattern | None:
    """Test the split of one name. If it holds, add it to the pattern with its reductions."""
    only_this_dim = DraftPattern(pattern.sample, dims, {})
    try:
        advice = try_split(Trial(pattern.sample, only_this_dim.form()), name)
    except (SpecError, ShardingError):
        return None
    if advice is None or _mixes_with_first_index(pattern.sample, dims, name):
        return None
    advised = parse(advice.form.pattern)
    reductions = list(pattern.reductions)
    for operand in (*advised.inputs, *advised.outputs):
        reductions += [Reduction(operand.label, name, word) for _, word in operand.reductions]
    return replace(pattern, split=(*pattern.split, name), reductions=tuple(reductions))


# What one huge value changes. A block's values may share a scale that is a power of 2. It changes
# no bit of an 8-bit float until it is so large that the float underflows, as on no random data.


def _mixes_with_first_index(sample: Sample, dims: Mapping[DimRef, Factors], name: str) -> bool:
    """Whether huge values at index 0 of a named dim change the results at its other indices."""
    if sample.under_test.reference:  # its structure has shown that
        return False
    changed = _with_huge_first_slices(sample, dims)
    if changed is None:
        return False
    for ref, factors in dims.items():
        old, new = sample.expected.get(ref.owner), changed.expected.get(ref.owner)
        if old is None or new is None or old.shape != new.shape:
            continue
        position = factors.index(name)
        unpacked = [-1 if factor == name else int(factor) for factor in factors]
        old, new = (
            t.unflatten(ref.dim, unpacked).movedim(ref.dim + position, 0) for t in (old, new)
        )
        if not compare(new[1:], old[1:], sample.tolerance(old)).ok:
            return True
    return False


def extent_of_first_index(sample: Sample, ref: DimRef) -> int:
    """Return how far along a dim the results change, if its index 0 gets huge values."""
    size = shapes_of(sample)[ref.owner][ref.dim]
    changed = _with_huge_first_slices(sample, [ref])
    if changed is None:
        return 0
    extent = 0
    for key, new in changed.expected.items():
        old = sample.expected.get(key)
        if not (isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape):
            continue
        moved = (abs_differences(new, old) > 0).nonzero()
        for dim in range(old.ndim):
            if old.shape[dim] == size and len(moved) > 0:
                extent = max(extent, int(moved[:, dim].max()) + 1)
    return extent


def _with_huge_first_slices(sample: Sample, refs: Collection[DimRef]) -> Sample | None:
    """Return None if none of the dims is of a float input, or if the op refuses the values."""
    dims = {ref.owner: ref.dim for ref in refs}
    changes = dict(sample.arguments)
    has_changed = False
    for name, index, tensor in sample.signature.each_tensor(sample.arguments):
        dim = dims.get(item_name(name, index))
        if dim is None or not tensor.is_floating_point() or tensor.numel() == 0:
            continue
        huge = min(2.0**24 * (1 + float(abs_values(tensor).max())), torch.finfo(tensor.dtype).max)
        values = tensor.detach().to(torch.float64, copy=True)
        values.select(dim, 0).fill_(huge)
        set_item(changes, name, index, values.to(tensor.dtype).requires_grad_(tensor.requires_grad))
        has_changed = True
    return sample.with_arguments(changes) if has_changed else None
