"""Generalize a drafted pattern from the sample's shapes to others on which it holds."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from ..._errors import ShardingError, SpecError
from ..._notation.expansion import Factors
from ..._notation.form import Form
from ..._notation.pattern import ANY
from .draft_pattern import DimRef, DraftPattern, shapes_of
from .findings import caught
from .sample_call import Sample
from .simulate import leaf_copy
from .tracing import Trace
from .trials import Trial

#: A split dim is also tried at this size, or at the largest that keeps within `_MAX_ELEMENTS`.
_LONG_SIZE = 10_000
_MAX_ELEMENTS = 2**21


def generalize_sizes(pattern: DraftPattern) -> DraftPattern:
    """Turn a pattern such as `x: b s 8, w: 8`, from `find_splits`, into `x: *b d, w: d`."""
    pattern = _fit_splits_to_kernel(pattern)
    pattern = _drop_accidental_splits(pattern)
    pattern = _name_fixed_sizes(pattern)
    pattern = _allow_broadcasts(pattern)
    return _merge_leading_dims(pattern)


def holds_on(form: Form, sample: Sample, with_harsher_data: bool = True) -> bool:
    """Whether a case fits a sample, no rule fails there, and any reference could be traced."""
    try:
        trial = Trial(sample, form)
    except (SpecError, ShardingError):
        return False
    if any(trial.refute(rule, with_harsher_data) for rule in trial.rules):
        return False
    return not trial.reference_unreadable


def _holds(pattern: DraftPattern, sample: Sample, with_harsher_data: bool = False) -> bool:
    return holds_on(pattern.form(), sample, with_harsher_data)


def _without_split(pattern: DraftPattern, name: str) -> DraftPattern:
    return replace(
        pattern,
        dims={ref: factors for ref, factors in pattern.dims.items() if name not in factors},
        split=tuple(other for other in pattern.split if other != name),
        reductions=tuple(r for r in pattern.reductions if r.dim_name != name),
    )


# Splits that the kernel takes


def _fit_splits_to_kernel(pattern: DraftPattern) -> DraftPattern:
    """Test the splits that were found on the reference again, on the kernel, which may be stricter.

    It may need rows whose length 8 divides, for example.
    """
    if pattern.sample.under_test.reference:
        for name in pattern.split:
            pattern = _with_smallest_blocks(pattern, name)
    return pattern


def _with_smallest_blocks(pattern: DraftPattern, name: str) -> DraftPattern:
    """Split a dim in the smallest blocks that the kernel takes, as in `(d 8)`, or not at all."""
    size = pattern.sizes[name]
    for block_size in range(1, size // 2 + 1):
        if size % block_size != 0:
            continue
        in_blocks = _in_blocks(pattern, name, block_size)
        # This split is tested alone, so that it is not dropped because another one fails.
        form = replace(in_blocks.form(), split=name)
        if holds_on(form, pattern.sample, with_harsher_data=False):
            return in_blocks
    return _without_split(pattern, name)


def _in_blocks(pattern: DraftPattern, name: str, block_size: int) -> DraftPattern:
    """With a `block_size` of 4, turn `d` into `(d 4)`, and `(d 2)` into `(d 8)`."""
    if block_size == 1:
        return pattern
    dims = {}
    for ref, factors in pattern.dims.items():
        if name in factors:
            end = factors.index(name) + 1
            old_block_size = math.prod(map(int, factors[end:]))
            dims[ref] = (*factors[:end], block_size * old_block_size)
    return pattern.with_dims(dims, {name: pattern.sizes[name] // block_size})


# Splits that hold at other sizes


def _drop_accidental_splits(pattern: DraftPattern) -> DraftPattern:
    """Drop each split that holds only at the sample's size."""
    for name in pattern.split:
        size = pattern.sizes[name]
        grown = pattern.resized({name: 2 * size + 1}) or pattern.resized({name: 2 * size})
        if grown is not None and not (_holds(pattern, grown) and _holds_when_long(pattern, name)):
            pattern = _without_split(pattern, name)
    return pattern


def _holds_when_long(pattern: DraftPattern, name: str) -> bool:
    """Test a split on a very long dim, to find a capacity limit or a branch on the dim's size."""
    if pattern.sample.under_test.reference:  # its structure has shown those
        return True
    size = pattern.sizes[name]
    shapes = shapes_of(pattern.sample)
    owners = {ref.owner for ref in pattern.dims}
    num_elements = sum(math.prod(shapes[owner]) for owner in owners)
    long_size = min(_LONG_SIZE, _MAX_ELEMENTS * size // max(num_elements, 1))
    long_size -= long_size % 2  # a packed dim only splits evenly
    if long_size <= size:
        return True
    long_sample = pattern.resized({name: long_size})
    if long_sample is None:
        return True

    try:
        trial = Trial(long_sample, replace(pattern.form(), split=name))
    except (SpecError, ShardingError):
        return False
    for rule in trial.rules:
        plan = trial.plan([rule], (2,))
        if plan is not None and trial.failures(plan):
            return False
    return True


# Names in place of numbers


def _name_fixed_sizes(pattern: DraftPattern) -> DraftPattern:
    """Replace each number by a name, if the rules hold at twice that size too.

    Dims of equal size get one name, unless a tensor has two of them. An output's dim that follows
    no input's becomes `?`. A block's size stays a number, unless an argument such as `groups` holds
    the number of blocks.
    """
    inputs = pattern.sample.tensors
    shapes = shapes_of(pattern.sample)
    in_size_arguments = [
        factors[0]
        for argument in pattern.size_arguments
        for factors in pattern.factors(argument)
        if len(factors) == 1
    ]
    has_fixed_blocks = any(
        isinstance(factors[-1], int) and factors[-2] not in in_size_arguments
        for factors in pattern.dims.values()
    )
    dims_by_size = _dims_that_end_in_a_number(pattern, in_size_arguments)

    output_dims: list[DimRef] = []  # those that are a number alone
    for leading_factors in dims_by_size.values():
        for ref, leading in leading_factors.items():
            if ref.owner not in inputs and not leading:
                output_dims.append(ref)
    pattern = pattern.with_dims(dict.fromkeys(output_dims, (ANY,)))

    for size, leading_factors in dims_by_size.items():
        dims_to_name = [ref for ref in leading_factors if ref not in output_dims]
        input_dims = [ref for ref in dims_to_name if ref.owner in inputs]
        if not input_dims:
            continue
        first = input_dims[0]
        name = pattern.new_name(_preferred_name(first.dim, len(shapes[first.owner])))
        dims = {ref: (*leading_factors[ref], name) for ref in dims_to_name}
        named = pattern.with_dims(dims, {name: size})

        grown = named.resized({name: 2 * size})
        # If the op refuses the larger call, then in a pattern with blocks the size may be theirs.
        may_vary = not has_fixed_blocks if grown is None else _holds(named, grown)
        if not may_vary or _reference_branches_on(named, name):
            continue

        is_twice_in_a_tensor = len({ref.owner for ref in input_dims}) < len(input_dims)
        if is_twice_in_a_tensor and not any(leading_factors.values()):
            # A square matrix does not show which other dims go with its rows, so each gets a name.
            for ref in input_dims:
                own_name = pattern.new_name()
                pattern = pattern.with_dims({ref: (own_name,)}, {own_name: size})
            continue

        pattern = named
        if grown is not None:
            same_size = [ref for ref in output_dims if ref in leading_factors]
            followers = [ref for ref in same_size if _size_in(grown, ref) == 2 * size]
            pattern = pattern.with_dims(dict.fromkeys(followers, (name,)))
    return pattern


def _dims_that_end_in_a_number(
    pattern: DraftPattern, in_size_arguments: Collection[str | int]
) -> dict[int, dict[DimRef, Factors]]:
    """Return by number the tensor dims whose last factor it is, each with its other factors.

    That leaves out 1, and the size of blocks whose number no size argument holds.
    """
    sample = pattern.sample
    dims_by_size: dict[int, dict[DimRef, Factors]] = {}
    for owner, shape in shapes_of(sample).items():
        if owner not in sample.tensors and owner not in sample.expected:
            continue
        for dim, size in enumerate(shape):
            ref = DimRef(owner, dim)
            *leading, last = pattern.dims.get(ref, (size,))
            is_fixed_block = bool(leading) and leading[-1] not in in_size_arguments
            if isinstance(last, int) and last > 1 and not is_fixed_block:
                dims_by_size.setdefault(last, {})[ref] = tuple(leading)
    return dims_by_size


def _preferred_name(dim: int, ndim: int) -> str:
    """Return the name that a person would give the dim, or "" if any will do."""
    if dim == ndim - 1:
        return "d"
    if dim == 0:
        return "b"
    return ""


def _size_in(sample: Sample, ref: DimRef) -> int | None:
    shape = shapes_of(sample).get(ref.owner, ())
    return shape[ref.dim] if ref.dim < len(shape) else None


def _reference_branches_on(pattern: DraftPattern, name: str) -> bool:
    """Whether the reference takes other steps when a dim is huge, though not when it is doubled.

    A reference that loops over the dim takes other steps in both cases. That is no branch, and the
    sample with the doubled dim has tested it.
    """
    sample = pattern.sample
    under_test = sample.under_test
    reference = under_test.reference
    if reference is None or not pattern.split:
        return False
    on_cpu = sample.signature.map_tensors(leaf_copy, under_test.to_device("cpu", sample.arguments))
    baseline = Trace(reference, sample.signature, on_cpu)
    on_meta = under_test.to_device("meta", on_cpu)

    def step_names(factor: int) -> list[str]:
        call = pattern.resized_arguments({name: pattern.sizes[name] * factor}, on_meta)
        return [step.name for step in Trace(reference, sample.signature, call, baseline).steps]

    with caught():  # a tensor that has the dim twice may be too large even for the meta device
        original, doubled, huge = step_names(1), step_names(2), step_names(2**20)
        return original == doubled and doubled != huge
    return False


# Dims that broadcast


def _allow_broadcasts(pattern: DraftPattern) -> DraftPattern:
    """Write `#b` for a dim of 1 that broadcasts against `b`, if the rules hold at either size."""
    for dims in _broadcast_candidates(pattern).values():
        broadcasting = pattern.with_dims(dims)
        all_full_size = broadcasting.resized({})
        if all_full_size is None or not _holds(broadcasting, all_full_size, with_harsher_data=True):
            continue
        # One tensor may also have the full size while the others keep their 1.
        if len(dims) > 1:
            mixed = (pattern.with_dims({ref: dims[ref]}).resized({}) for ref in dims)
            if not all(sample is None or _holds(broadcasting, sample) for sample in mixed):
                continue
        pattern = broadcasting
    return pattern


def _broadcast_candidates(pattern: DraftPattern) -> dict[str, dict[DimRef, Factors]]:
    """Return for each split dim of the largest input the dims of 1 that broadcast against it."""
    tensors = pattern.sample.tensors
    largest = max(tensors, key=lambda name: (tensors[name].ndim, tensors[name].numel()))
    largest_dims = pattern.factors(largest)
    candidates: dict[str, dict[DimRef, Factors]] = {}
    for name, tensor in tensors.items():
        trailing_dims = largest_dims[len(largest_dims) - tensor.ndim :]
        for dim, factors in enumerate(trailing_dims):
            if tensor.shape[dim] == 1 and len(factors) == 1 and factors[0] in pattern.split:
                split_name = str(factors[0])
                candidates.setdefault(split_name, {})[DimRef(name, dim)] = (f"#{split_name}",)
    return candidates


# Any number of leading dims


def _merge_leading_dims(pattern: DraftPattern) -> DraftPattern:
    """Turn leading split dims such as `b s` into the run `*b`, if other ndims pass the tests."""
    for names in _run_candidates(pattern):
        run = f"*{names[0]}"
        merged = _with_run(pattern, names)
        # The run gets one dim more than in the sample, and neighbouring dims get different sizes.
        longer = merged.resized({run: (4, *(2 + i % 2 for i in range(len(names))))})
        if longer is None or not _holds(merged, longer, with_harsher_data=True):
            continue
        shorter = (merged.resized({run: (5, 4, 3, 2)[:ndim]}) for ndim in range(len(names)))
        if all(sample is None or _holds(merged, sample) for sample in shorter):
            return merged
    return pattern


def _run_candidates(pattern: DraftPattern) -> Iterator[tuple[str, ...]]:
    """Yield the names of the first input's leading dims that could form a run, the most first.

    They must all split, with the same reductions. A tensor that has one must start with them all.
    """
    owners = dict.fromkeys(ref.owner for ref in pattern.dims)
    shapes = [pattern.factors(owner) for owner in owners]
    first_input = pattern.factors(next(iter(pattern.sample.tensors)))

    def reductions_of(name: str) -> set[tuple[str, str]]:
        return {(r.label, r.word) for r in pattern.reductions if r.dim_name == name}

    def names_in(shape: list[Factors]) -> set[str]:
        return {str(factor).lstrip("#") for factors in shape for factor in factors}

    for length in range(len(first_input), 0, -1):
        names = tuple(str(factors[0]) for factors in first_input[:length])
        if not set(names) <= set(pattern.split):
            continue
        if any(reductions_of(name) != reductions_of(names[0]) for name in names):
            continue
        as_leading_dims = [(name,) for name in names]
        if all(
            shape[:length] == as_leading_dims for shape in shapes if names_in(shape) & set(names)
        ):
            yield names


def _with_run(pattern: DraftPattern, names: tuple[str, ...]) -> DraftPattern:
    """Replace these dims by one run, which takes the first one's name."""
    first, *others = names
    dims: dict[DimRef, Factors] = {}
    for ref, factors in pattern.dims.items():
        if factors == (first,):
            dims[ref] = (f"*{first}",)
        elif factors[0] in names:
            dims[ref] = ()
    return replace(
        pattern.with_dims(dims),
        split=tuple(name for name in pattern.split if name not in others),
        reductions=tuple(r for r in pattern.reductions if r.dim_name not in others),
    )
