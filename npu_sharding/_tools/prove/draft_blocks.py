"""Find the blocks of a dim that is ragged in the sample, or too short to split.

Such a dim is made longer. That shows which dims count its blocks, and where it can be split. The
rest of the search then runs on a sample in which it has two whole blocks, so that it is a packed
dim such as `(n 64)`. `draft_ragged.py` turns that into `k/64` at the end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..._notation.expansion import Factors
from ..._notation.sizes import ceil_div
from .draft_pattern import DimRef, DraftPattern, shapes_of
from .draft_ragged import with_ragged_blocks
from .draft_splits import MAX_BLOCKS_TRIED, extent_of_first_index, if_it_splits, index_inputs
from .sample_call import Sample

#: The size of the blocks that each of some input dims counts. It is 1 for one that is the long dim.
_Blocks = Mapping[DimRef, int]

#: A dim is made at least this long, and twice that if a dim of 1 may count its one block.
_LONG_SIZE = 512
#: No larger input is made up.
_MAX_ELEMENTS = 2**22
#: The blocks that are guessed besides the values of int arguments, the likeliest first.
_USUAL_BLOCKS = (32, 64, 128, 16, 256, 8, 4, 2, 512, 192, 96, 48)
#: For each dim, so many choices of the inputs that hold it are tried, and so many with counts.
_MAX_GROUPS_TRIED = 8
_MAX_GUESSES_TRIED = 200


class _LongDim(NamedTuple):
    """A dim of the pattern, and a call in which it is longer than in the sample.

    Attributes:
        blocks: the dims of inputs and outputs that hold it or count its blocks, with their blocks.
        multiples: the dims of outputs that are a multiple of it, with their factors.
    """

    blocks: _Blocks
    multiples: Mapping[DimRef, int]
    sample: Sample

    @property
    def counted_block(self) -> int:
        """The fewest indices that are whole blocks for every dim that counts."""
        return math.lcm(*self.blocks.values())

    def packed(self, name: str, block: int) -> dict[DimRef, Factors]:
        """Return the factors of each dim, if `name` is the number of blocks of this size."""
        sizes = {ref: block // counted for ref, counted in self.blocks.items()}
        sizes |= {ref: block * factor for ref, factor in self.multiples.items()}
        return {ref: (name, size) if size > 1 else (name,) for ref, size in sizes.items()}


def find_blocks(found: DraftPattern) -> DraftPattern | None:
    """Look for blocks that `find_splits` has missed. Return None if there are none.

    The new pattern names only the dims that have blocks, and its sample has two blocks of each.
    """
    sample = found.sample
    shapes = shapes_of(sample)
    input_dims = [DimRef(name, dim) for name, t in sample.tensors.items() for dim in range(t.ndim)]
    # The longest go first, so that the dims which count their blocks are taken by then.
    input_dims.sort(key=lambda ref: -shapes[ref.owner][ref.dim])

    pattern = DraftPattern(sample, {}, {})
    tried: set[DimRef] = set()
    for start in input_dims:
        if start in tried or not _may_have_other_blocks(found, start):
            continue
        long_dim = _lengthen(sample, start, taken=pattern.dims.keys())
        if long_dim is None:
            continue
        tried.update(long_dim.blocks)
        in_blocks = _in_blocks(found, start, long_dim, pattern.new_name("n"))
        if in_blocks is not None and in_blocks.dims.keys().isdisjoint(pattern.dims):
            pattern = replace(
                pattern.with_dims(in_blocks.dims, in_blocks.sizes),
                split=pattern.split + in_blocks.split,
                reductions=pattern.reductions + in_blocks.reductions,
            )
    return pattern.on_sample(sample) if pattern.dims else None


def _has_dim_of_one(sample: Sample) -> bool:
    shapes = shapes_of(sample)
    return any(1 in shapes.get(owner, ()) for owner in (*sample.tensors, *sample.expected))


def _is_free(found: DraftPattern, ref: DimRef) -> bool:
    """Whether the dim splits anywhere, in the sample."""
    return ref in found.dims and isinstance(found.dims[ref][-1], str)


def _may_have_other_blocks(found: DraftPattern, ref: DimRef) -> bool:
    if shapes_of(found.sample)[ref.owner][ref.dim] < 2:
        return False
    # A dim of 1 may count blocks. It then looks as if it broadcasts, or like a reduction's result.
    if ref not in found.dims or _has_dim_of_one(found.sample):
        return True
    if _is_free(found, ref):
        return False
    return 2 * found.sizes[str(found.dims[ref][-2])] > MAX_BLOCKS_TRIED


def _int_arguments(sample: Sample) -> list[int]:
    """Return the values that may be a block's size. MX scales come in pairs, so also twice each."""
    values = [value for value in sample.arguments.values() if type(value) is int]
    return [value * factor for value in values if 1 < value <= 1024 for factor in (1, 2)]


# Which dims grow together


def _lengthen(sample: Sample, start: DimRef, taken: Collection[DimRef]) -> _LongDim | None:
    """Find a call that the op accepts, in which an input's dim is much longer."""
    size = shapes_of(sample)[start.owner][start.dim]
    length = _LONG_SIZE
    if _has_dim_of_one(sample):
        length = max([2 * length, *(2 * value for value in _int_arguments(sample))])
    while length < 2 * size:
        length *= 2
    # An op that takes only whole blocks of, say, 48 takes any multiple of the sample's size.
    lengths = dict.fromkeys([length, size * ceil_div(length, size)])

    for blocks in itertools.islice(_groups(sample, start, taken, block=1), _MAX_GROUPS_TRIED):
        for each in lengths:
            if long_sample := _call_of_length(sample, blocks, each):
                return _with_outputs(sample, long_sample, start, blocks)

    for blocks in itertools.islice(_guesses(sample, start, taken), _MAX_GUESSES_TRIED):
        block = math.lcm(*blocks.values())
        length = block * max(7, ceil_div(2 * size, block))
        long_sample = _call_of_length(sample, blocks, length)
        if long_sample is not None and _needs_each_count(sample, blocks, length):
            return _with_outputs(sample, long_sample, start, blocks)
    return None


def _guesses(sample: Sample, start: DimRef, taken: Collection[DimRef]) -> Iterator[_Blocks]:
    """Yield groups of input dims of which some count blocks, the likeliest first."""
    shapes = shapes_of(sample)
    size = shapes[start.owner][start.dim]
    counts = [count for name in sample.tensors for count in shapes[name] if 1 < count < size]
    exact = [size // count for count in counts if size % count == 0]
    guesses: list[tuple[int, _Blocks]] = []
    for block in dict.fromkeys([*_int_arguments(sample), *_USUAL_BLOCKS, *exact]):
        groups = (g for g in _groups(sample, start, taken, block) if block in g.values())
        guesses += enumerate(itertools.islice(groups, _MAX_GUESSES_TRIED))
    guesses.sort(key=lambda guess: guess[0])  # so that each block gets its best guesses tried
    return (blocks for _, blocks in guesses)


def _groups(
    sample: Sample, start: DimRef, taken: Collection[DimRef], block: int
) -> Iterator[_Blocks]:
    """Yield ways in which the other inputs hold the dim `start`, count its blocks, or lack it."""
    size = shapes_of(sample)[start.owner][start.dim]
    choices = []
    for name, tensor in sample.tensors.items():
        if name == start.owner:
            continue
        dims = {DimRef(name, dim): length for dim, length in enumerate(tensor.shape)}
        dims = {ref: length for ref, length in dims.items() if ref not in taken}
        choice: list[_Blocks] = [{ref: 1} for ref, length in dims.items() if length == size]
        if block > 1:
            count = ceil_div(size, block)
            choice += [{ref: block} for ref, length in dims.items() if length == count]
            # One element may hold two fp4 values, or eight int4 values.
            choice += [{ref: n} for ref in dims for n in (2, 8) if n * dims[ref] == size]
        choices.append([*choice, {}])

    combinations = itertools.product(*(range(len(choice)) for choice in choices))
    for positions in sorted(itertools.islice(combinations, 4096), key=sum):
        blocks = {start: 1}
        for choice, position in zip(choices, positions, strict=True):
            blocks.update(choice[position])
        yield blocks


def _call_of_length(sample: Sample, blocks: _Blocks, length: int) -> Sample | None:
    return _call_of_sizes(sample, {ref: ceil_div(length, block) for ref, block in blocks.items()})


def _call_of_sizes(sample: Sample, sizes: Mapping[DimRef, int]) -> Sample | None:
    """Return None if the op refuses these sizes, or if an input would be too large."""
    for ref, size in sizes.items():
        tensor = sample.tensors[str(ref.owner)]
        if tensor.numel() * size > _MAX_ELEMENTS * tensor.shape[ref.dim]:
            return None
    return DraftPattern(sample, {ref: (size,) for ref, size in sizes.items()}, {}).resized({})


def _needs_each_count(sample: Sample, blocks: _Blocks, length: int) -> bool:
    """Whether the op refuses one scale fewer. It may ignore those that it has too many."""
    sizes = {ref: length // block for ref, block in blocks.items()}
    counts = [ref for ref, block in blocks.items() if block > 1]
    return not any(_call_of_sizes(sample, sizes | {ref: sizes[ref] - 1}) for ref in counts)


def _with_outputs(
    sample: Sample, long_sample: Sample, start: DimRef, input_blocks: _Blocks
) -> _LongDim | None:
    """Add the output dims that grew. Return None if one is neither a multiple nor a count."""
    shapes, long_shapes = shapes_of(sample), shapes_of(long_sample)
    size, length = shapes[start.owner][start.dim], long_shapes[start.owner][start.dim]
    blocks = dict(input_blocks)
    multiples = {}
    for key in sample.expected:
        shape, long_shape = shapes.get(key, ()), long_shapes.get(key, ())
        if len(shape) != len(long_shape):
            return None
        for dim, (count, long_count) in enumerate(zip(shape, long_shape, strict=True)):
            ref = DimRef(key, dim)
            if count == long_count or ref in blocks:
                continue
            if count % size == 0 and long_count * size == count * length:
                multiples[ref] = count // size
                continue
            fitting = _blocks_that_fit(range(2, length), size, count)
            fitting = _blocks_that_fit(fitting, length, long_count)
            if len(fitting) > 1 and (longer := _call_of_length(sample, input_blocks, 8 * length)):
                fitting = _blocks_that_fit(fitting, 8 * length, shapes_of(longer)[key][dim])
            if not fitting:
                return None
            # Of several, take an argument's value, or else the one with the most factors of 2.
            blocks[ref] = max(fitting, key=lambda b: (b in _int_arguments(sample), b & -b))
    return _LongDim(blocks, multiples, long_sample)


def _blocks_that_fit(blocks: Collection[int], size: int, count: int) -> list[int]:
    return [block for block in blocks if ceil_div(size, block) == count]


# Where the long dim splits


def _in_blocks(
    found: DraftPattern, start: DimRef, long_dim: _LongDim, name: str
) -> DraftPattern | None:
    """Return a pattern of this one dim, as two blocks. Return None if it has no blocks."""
    sample = found.sample
    if long_dim.counted_block == 1 and _is_free(found, start):
        return None
    owners = {ref.owner for ref in long_dim.blocks}
    if sample.under_test.reference or owners.issuperset(index_inputs(sample)):  # as `find_splits`
        block = _smallest_block(sample, long_dim, start)
        if block == 1:
            return None
        if block is not None and (split := _split(sample, long_dim, name, block)):
            return split
    if long_dim.counted_block == 1 or start in found.dims:
        return None

    # It does not split, but the pattern must still say that another dim counts its blocks.
    unsplit = _two_blocks(sample, long_dim, name, long_dim.counted_block)
    if unsplit is None:
        return None
    if any(block > 1 and ref.owner in sample.tensors for ref, block in long_dim.blocks.items()):
        return unsplit
    return unsplit if with_ragged_blocks(unsplit, name) else None  # else the count becomes a `?`


def _smallest_block(sample: Sample, long_dim: _LongDim, start: DimRef) -> int | None:
    """Return the smallest block at whose multiples the dim splits, or None if there is none."""
    counted = long_dim.counted_block

    def splits_at(index: int) -> bool:
        return _split(sample, long_dim, "n", index) is not None

    if counted > 1 and splits_at(counted) and splits_at(3 * counted):
        return counted
    # No tensor counts the blocks. One split at 256 rules out all the powers of 2 up to there.
    guesses = [extent_of_first_index(long_dim.sample, start), _LONG_SIZE // 2]
    guesses += _int_arguments(sample)[::2]
    multiples = dict.fromkeys(math.lcm(counted, guess) for guess in guesses if guess > 1)
    length = shapes_of(long_dim.sample)[start.owner][start.dim]
    coarse = next((m for m in multiples if 2 * m <= length and splits_at(m)), None)
    if coarse is None:
        return None
    # A short call might lie within one block and prove little, so each is tried past `coarse`.
    divisors = [block for block in range(counted, coarse, counted) if coarse % block == 0]
    return next((block for block in divisors if splits_at(coarse + block)), coarse)


def _two_blocks(sample: Sample, long_dim: _LongDim, name: str, block: int) -> DraftPattern | None:
    return DraftPattern(sample, long_dim.packed(name, block), {name: 2}).on_sample(sample)


def _split(sample: Sample, long_dim: _LongDim, name: str, block: int) -> DraftPattern | None:
    """Return the pattern that splits two blocks of this size, if its rule holds."""
    pattern = _two_blocks(sample, long_dim, name, block)
    return None if pattern is None else if_it_splits(pattern, pattern.dims, name)
