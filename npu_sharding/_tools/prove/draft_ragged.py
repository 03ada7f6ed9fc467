"""Turn a drafted packed dim such as `(n 64)` into `k/64`, which also fits ragged sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from ..._errors import ShardingError, SpecError
from ..._notation.expansion import Factors
from ..._notation.signature import Arguments
from .draft_pattern import DimRef, DraftPattern
from .draft_sizes import holds_on
from .findings import caught
from .sample_call import Sample
from .simulate import run_whole
from .trials import Trial

#: `k/(2 block_size)` is the largest multiple of an argument that is common. Leave some room.
_MAX_ARGUMENT_FACTOR = 4


def generalize_blocks(packed: DraftPattern) -> DraftPattern:
    """Write a dim in blocks if the op takes a ragged last one, or if an argument gives its size."""
    pattern = packed
    for name in packed.sizes:
        pattern = with_ragged_blocks(pattern, name) or pattern

    # An op that takes only whole blocks keeps its packed dims, unless an argument gives the block.
    all_in_blocks = pattern
    for name in packed.sizes:
        all_in_blocks = _unpacked(all_in_blocks, name) or all_in_blocks
    for argument in packed.sample.arguments:
        named = _with_block_argument(all_in_blocks, argument)
        if named is not None:
            pattern = all_in_blocks = named

    for name in pattern.block_sizes:
        if free := [letter for letter in "kmn" if letter not in pattern.sizes]:
            pattern = pattern.renamed(name, free[0])
    return pattern


def _unpacked(pattern: DraftPattern, name: str) -> DraftPattern | None:
    """Turn `(n 64)` into `n`, `(n 32)` into `n/2` and `n` into `n/64`, if all dims allow that."""
    units: dict[DimRef, int] = {}
    for ref, factors in pattern.dims.items():
        if name not in factors and f"#{name}" not in factors:
            continue
        first, *others = factors
        is_number_of_blocks = first == name and all(isinstance(f, int) for f in others)
        if not is_number_of_blocks or ref.owner in pattern.size_arguments:
            return None
        units[ref] = math.prod(map(int, others))
    block = max((units[ref] for ref in units if ref.owner in pattern.sample.tensors), default=1)
    if block == 1 or name in pattern.block_sizes:
        return None

    dims: dict[DimRef, Factors] = {}
    counts: dict[DimRef, Factors] = {}
    for ref, unit in units.items():
        if block % unit != 0:  # such as `(n 6)` beside `(n 4)`
            return None
        dims[ref] = (name,)
        if unit < block:
            counts[ref] = (block // unit,)
    return replace(
        pattern.with_dims(dims, {name: pattern.sizes[name] * block}),
        counts={**pattern.counts, **counts},
        block_sizes={**pattern.block_sizes, name: (block,)},
    )


# A short last block


def with_ragged_blocks(packed: DraftPattern, name: str) -> DraftPattern | None:
    """Return the pattern with `name/64` for `(name 64)`, if it holds with a short last block."""
    pattern = _unpacked(packed, name)
    if pattern is None:
        return None
    block = pattern.block_of(name, pattern.sample.arguments)
    # An op may want an even size, as fp4 does, or a multiple of a smaller block.
    shortfalls = dict.fromkeys([1, 2, 8, block // 2, block - 1])
    has_ragged_call = False
    for shortfall in shortfalls:
        if not 0 < shortfall < block:
            continue
        # Only with more ranks than missing indices do all shards start at a block.
        num_ranks = shortfall + 1 if shortfall <= 2 else 1
        sizes = {name: max(num_ranks, 2) * block - shortfall}
        sample = _accepted_call(pattern, sizes, {})
        if sample is None:
            continue
        if not (pattern.fits(sample, sizes) and _shards_agree(pattern, sample, name, num_ranks)):
            return None
        has_ragged_call = True
    return pattern if has_ragged_call else None


def _accepted_call(
    pattern: DraftPattern, sizes: dict[str, int], scalars: Arguments
) -> Sample | None:
    """Return the call with these sizes and scalars, or None if the op or its reference raises."""
    sample = pattern.sample
    under_test = sample.under_test
    arguments = pattern.resized_arguments(sizes, sample.arguments | scalars)
    if under_test.reference:  # a kernel on a device may not survive a call that is wrong
        with caught() as errors:
            on_cpu = under_test.to_device("cpu", arguments)
            run_whole(under_test.reference, sample.signature, on_cpu)
        if errors:
            return None
    return sample.with_arguments(arguments)


def _shards_agree(pattern: DraftPattern, sample: Sample, name: str, num_ranks: int) -> bool:
    if name not in pattern.split or num_ranks == 1:
        return True
    try:
        trial = Trial(sample, replace(pattern, split=(name,)).form())
    except (SpecError, ShardingError):
        return False
    plans = [trial.plan([rule], (num_ranks,)) for rule in trial.rules]
    return not trial.first_failures(plan for plan in plans if plan is not None)


# A block that an argument gives


def _with_block_argument(pattern: DraftPattern, argument: str) -> DraftPattern | None:
    """Write `k/block_size` for `k/64`, if the blocks follow that argument to other values."""
    sample = pattern.sample
    value = sample.arguments[argument]
    is_int = sample.signature.parameters[argument].kind == "int" and type(value) is int
    if not is_int or value < 2 or argument in pattern.size_arguments:
        return None
    for chosen in _choices_of_blocks(pattern, value):
        named = _with_argument_in(pattern, chosen, argument)
        if _follows_argument(pattern, named, argument):
            return named
    return None


def _choices_of_blocks(pattern: DraftPattern, value: int) -> Iterator[Collection[tuple[str, int]]]:
    """Yield the sets of blocks that an argument of this value may give, the smaller sets first."""
    blocks = list(pattern.block_sizes.items())
    blocks += [(str(pattern.dims[ref][0]), block) for ref, block in pattern.counts.items()]
    candidates = []
    for name, (size, *arguments) in dict.fromkeys(blocks):
        is_number = isinstance(size, int) and not arguments
        if is_number and int(size) % value == 0 and int(size) <= _MAX_ARGUMENT_FACTOR * value:
            candidates.append((name, int(size)))
    for count in range(1, len(candidates) + 1):
        yield from itertools.combinations(candidates, count)


def _with_argument_in(
    pattern: DraftPattern, chosen: Collection[tuple[str, int]], argument: str
) -> DraftPattern:
    value = pattern.sample.arguments[argument]

    def with_argument(name: str | int, block: Factors) -> Factors:
        if (name, *block) not in chosen:
            return block
        factor = int(block[0]) // value
        return (factor, argument) if factor > 1 else (argument,)

    return replace(
        pattern,
        counts={ref: with_argument(pattern.dims[ref][0], b) for ref, b in pattern.counts.items()},
        block_sizes={name: with_argument(name, b) for name, b in pattern.block_sizes.items()},
    )


def _follows_argument(fixed: DraftPattern, named: DraftPattern, argument: str) -> bool:
    """Whether `named` holds at the argument's other values, and says more than `fixed` does."""
    value = fixed.sample.arguments[argument]
    says_more = False
    for other in dict.fromkeys([2 * value, 3 * value, value // 2]):
        holds = _holds_with(named, {argument: other})
        if holds is False:
            return False
        # A larger block than the op's own holds too, so that alone shows nothing.
        if holds and not says_more:
            says_more = other < value or not _holds_with(fixed, {argument: other})
    return says_more


def _holds_with(pattern: DraftPattern, scalars: Arguments) -> bool | None:
    """Test two blocks of each dim with these scalars. Return None if the op refuses them."""
    arguments = pattern.sample.arguments | scalars
    sizes = {name: 2 * pattern.block_of(name, arguments) for name in pattern.block_sizes}
    sample = _accepted_call(pattern, sizes, scalars)
    if sample is None:
        return None
    return pattern.fits(sample, sizes) and holds_on(pattern.form(), sample)
