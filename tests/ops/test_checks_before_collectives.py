"""A call that the kernel refuses for its shapes, dtypes or scalars is refused when it is planned.

Each op's samples are mutated. A check that lived only in a kernel would raise after the
collectives, and perhaps on some ranks only. A seeded few mutations run; `--full` runs all.
"""

import itertools
import random
import re
from contextlib import nullcontext

import pytest
import torch
from support.calls import ENTRIES_WITH_RULES
from support.device_kernels import chip_kernels

import npu_sharding
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding import ShardingError
from npu_sharding._tools.prove.communication import alone
from npu_sharding._tools.prove.samples import samples_of

ENTRIES = [entry for entry in ENTRIES_WITH_RULES if entry.op.namespace == "npu"]
DTYPES = torch.float16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool
DTYPES += torch.float8_e4m3fn, torch.complex64
#: The refusals that a plan cannot foresee, since it sees no values and no strides; and SwiGLU's of
#: unaligned rows, which every plan pads.
EXEMPT = re.compile(
    "marks another number|name each row once|leaves keys open|gives groups of"
    "|each number below their length|expert ids|with strides|transposed view|a contiguous input"
    "|a multiple of 64 bytes|negative index|True above the diagonal"
    "|adds up to|ends at the last row|cumulative ends"
)


def resized(tensor, shape):
    values = tensor.flatten() if tensor.numel() else tensor.new_zeros(1)
    picks = torch.arange(torch.Size(shape).numel()) % len(values)
    return values.index_select(0, picks).view(shape)


def other_tensors(tensor):
    shape = list(tensor.shape)
    shapes = [[], shape[1:], shape[:-1], [1, *shape], [2, *shape], [*shape, 1], [*shape, 2]]
    for d, size in enumerate(shape):
        shapes += [[*shape[:d], new, *shape[d + 1 :]] for new in {0, 1, size + 1, 2 * size}]
    is_template = tensor.numel() > 10**6
    for new in [[8, 8], [1, *shape], [2048, 1]] if is_template else shapes:
        yield lambda new=new: tensor.new_zeros(new) if is_template else resized(tensor, new)
    for dtype in () if is_template else DTYPES:
        yield lambda dtype=dtype: tensor.to(dtype)


def other_values(value, kind, call):
    """Yield makers of values of the schema's type `kind`."""
    if value is not None and kind.startswith("Optional"):
        yield lambda: None
    if isinstance(value, torch.Tensor):
        yield from other_tensors(value)
    elif "List[Tensor]" in kind and value:
        yield from (lambda new=new: new for new in ([], value[:-1], value + value[:1]))
        for make in other_tensors(value[-1]):
            yield lambda make=make: [*value[:-1], make()]
            yield lambda make=make: [make()] * len(value)
    elif "Tensor" in kind:
        first = next(x for x in call.values() if isinstance(x, (torch.Tensor, list)))
        first = first[0] if isinstance(first, list) else first
        for shape in ([], [2], first.shape[-1:], first.shape[-2:], first.shape):
            new = torch.ones(shape, dtype=first.dtype)
            yield lambda new=new: [new] if "List" in kind else new
    else:
        yield from (lambda new=new: new for new in other_scalars(value, kind))


def other_scalars(value, kind):
    if "ScalarType" in kind or isinstance(value, torch.dtype):
        return DTYPES
    if "List" in kind:
        value = list(value or [2, 3])
        last = (value[-1] + 1, value[-1] - 1, 0, -1)
        return [], value[1:], value[::-1], [*value, 0], *([*value[:-1], n] for n in last)
    if "int" in kind.lower():
        return {-100, -2, -1, 0, 1, 2, 3, 4, 9, 100, min(value or 0, 99) + 1}
    if "str" in kind:
        return (
            "",
            "other",
            (value or "aiv").swapcase(),
            "TND",
            "BSH",
            "BSND",
            "sum",
            "none",
            "quarter",
        )
    return (not value,) if "bool" in kind else (-1.0, 0.0, 0.5, 2.0)


def mutations(entry, call):
    """Yield makers of calls: with one argument changed, or one size or dtype in all of them."""
    signature = entry.spec.signature
    for argument in entry.op._schema.arguments:
        name = {"self": "input"}.get(argument.name, argument.name)
        for make in other_values(call[name], str(argument.real_type), call):
            yield lambda name=name, make=make: call | {name: make()}

    def with_size(old, new):
        def resize(t):
            return resized(t, [new if n == old else n for n in t.shape]) if old in t.shape else t

        def replace(x):
            return new if type(x) is int and x == old else x

        scalars = {
            k: [*map(replace, v)] if isinstance(v, list) else replace(v) for k, v in call.items()
        }
        return signature.map_tensors(resize, scalars)

    sizes = {n for _, _, t in signature.each_tensor(call) for n in t.shape} - {2048}
    for old in sorted(sizes):
        yield from (lambda old=old, new=new: with_size(old, new) for new in (0, 1, old + 1))
    for dtype in DTYPES:
        yield lambda dtype=dtype: signature.map_tensors(
            lambda t: t.to(dtype) if t.is_floating_point() else t, call
        )


def kernel_error(entry, call):
    """Return the kernel's error, unless other values in the integer tensors cure it."""
    signature, first = entry.spec.signature, None
    names = [
        name
        for name, x in call.items()
        if getattr(x, "dtype", None) in (torch.int32, torch.int64)
        and name not in (entry.spec.reads or "")
    ]
    fillings = torch.clone, torch.zeros_like, lambda t: torch.arange(t.numel()).view(t.shape).to(t)
    for fills in itertools.islice(itertools.product(fillings, repeat=len(names)), 9):
        filled = {name: fill(call[name]) for name, fill in zip(names, fills, strict=True)}
        try:
            with alone():
                entry.op(**signature.map_tensors(torch.clone, call) | filled)
        except Exception as error:
            first = first or error
        else:
            return None
    return None if EXEMPT.search(str(first)) else first


def planning_problem(entry, call, mesh, error):
    """Say what is wrong with the answer of `explain` to a call that the kernel refuses."""
    signature, plain = entry.spec.signature, (entry.spec.reads or "").split()
    sharded = signature.map_tensors(lambda t: placed(mesh, t), call)
    if not list(signature.each_tensor(call)):
        return None
    if entry.spec.communicates:
        sharded["hcom"] = mesh.get_group().group_name
    try:
        explanation = npu_sharding.explain(entry.op, **sharded | {n: call[n] for n in plain})
    except ShardingError:
        return None
    except Exception as other:
        return f"planning crashes with {other!r}"
    lacks_a_reference = isinstance(error, NotImplementedError) and "the reference" in str(error)
    # A call that the spec does not cover goes to torch_npu's rule, if there is one, unplanned.
    if (lacks_a_reference or entry.had_registration) and "does not cover" in str(explanation):
        return None
    return f"only the kernel raises {str(error)[:160]!r}"


def described(signature, sample, call):
    def short(arguments):
        return signature.map_tensors(lambda t: (t.dtype, list(t.shape)), arguments)

    return {name: value for name, value in short(call).items() if value != short(sample)[name]}


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.spec.signature.name)
def test_planning_refuses_what_the_kernel_refuses(entry, request):
    signature, rng = entry.spec.signature, random.Random(0)
    samples = [signature.map_tensors(torch.Tensor.detach, s) for s in samples_of(entry)]
    every = [(sample, make) for sample in samples for make in mutations(entry, sample)]
    is_full, problems, refused = request.config.getoption("full"), {}, 0
    with fake_mesh(2) as mesh:
        for chip, count in ((None, 60), ("A2", 10), ("950", 10)):
            with chip_kernels(chip) if chip else nullcontext():
                for sample, make in every if is_full else rng.sample(every, min(count, len(every))):
                    if error := kernel_error(entry, call := make()):
                        refused += 1
                        if problem := planning_problem(entry, call, mesh, error):
                            problems.setdefault(problem, (chip, described(signature, sample, call)))
    assert not problems, "\n".join(f"{call}: {problem}" for problem, call in problems.items())
    if len(signature.tensors) > 1 and "cast" not in signature.name:
        assert refused, "tensors that do not fit each other were not refused"
