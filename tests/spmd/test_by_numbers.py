"""Every program that the checker accepts equals the whole call, and each plain rule is typed."""

import itertools
import math
import random

import pytest
import torch
from spmd_types import SpmdTypeError
from support.calls import binding_of, is_backward_op, named_samples, swept_tensors
from support.spmd_programs import Program, size_choices

from npu_sharding._adapter.planner import global_call
from npu_sharding._notation.rules import rules_of
from npu_sharding._planning.plan import Plan
from npu_sharding.op_specs._common import is_float

SAMPLES = named_samples(with_inner_ops=True)


class Sweep:
    """The programs for one sample call on one mesh."""

    def __init__(self, name, mesh):
        self.entry, self.sample = SAMPLES[name]
        if is_backward_op(name):  # it has no derivative of its own
            self.sample = self.entry.spec.signature.map_tensors(torch.detach, self.sample)
        self.mesh, self.random = mesh, random.Random(name)
        self.binding = binding_of(self.entry, self.sample)
        self.tensors = self.entry.spec.signature.each_tensor(self.sample)
        names = self.binding.expanded.checked.sizes
        self.sizes = {name: self.sample[name] for name in names if self.sample[name] is not None}
        self.factors = sorted({1, *mesh, math.prod(mesh)})
        swept = [(name, index) for name, index, _ in swept_tensors(self.entry, self.sample)]
        self.choices = [
            self._even_types(x) if (name, index) in swept else [("R",) * len(mesh)]
            for name, index, x in self.tensors
        ]

    def _even_types(self, tensor):
        on_one_axis = ["R", *["P"] * is_float(tensor.dtype), *range(tensor.ndim)]
        return [
            types
            for types in itertools.product(on_one_axis, repeat=len(self.mesh))
            if all(self._divides(size, dim, types) for dim, size in enumerate(tensor.shape))
        ]

    def _divides(self, size, dim, types):
        ranks = math.prod(n for n, t in zip(self.mesh, types, strict=True) if t == dim)
        return ranks == 1 or (size > 0 and size % ranks == 0)

    def of_plain_rules(self):
        """Return the inputs' types under each choice of rules that needs no more than the op."""
        spec, found = self.entry.spec, []
        infos = spec.infos(self.sample)
        rules = [r for r in rules_of(self.binding) if not (r.body or r.first_rank_only)]
        for chosen in itertools.product(rules, repeat=len(self.mesh)):
            placements = [p for rule in chosen for p in rule.inputs + rule.outputs]
            if any(p.split_factor > 1 or p.reduce_op not in ("", "sum") for p in placements):
                continue
            if [r.fused for r in chosen] != [False] * (len(chosen) - 1) + [spec.communicates]:
                continue
            inputs = tuple(zip(*(rule.inputs for rule in chosen), strict=True))
            types = tuple(tuple(p.dim if p.kind == "S" else p.kind for p in x) for x in inputs)
            is_even = all(t in choices for t, choices in zip(types, self.choices, strict=True))
            call = global_call(self.entry, infos, self.mesh, inputs)
            if is_even and Plan(call, chosen).why_invalid() is None:
                found.append(types)
        return found

    def assignments(self, most):
        """Return all of them, if there are at most so many. Else return each plain rule's, the
        replicated one, all that differ from a rule's in one input, and random ones."""
        if math.prod(map(len, self.choices)) <= most:
            return list(itertools.product(*self.choices))
        of_rules = self.of_plain_rules()
        near = [
            (*types[:i], other, *types[i + 1 :])
            for types in of_rules
            for i, choices in enumerate(self.choices)
            for other in choices
        ]
        self.random.shuffle(near)
        drawn = [tuple(map(self.random.choice, self.choices)) for _ in range(most)]
        first = [*of_rules, (("R",) * len(self.mesh),) * len(self.tensors)]
        return list(dict.fromkeys([*first, *near, *drawn]))[: max(most, len(first))]

    def is_typed(self, types, local_mode=False, refusals=SpmdTypeError):
        """Whether the checker accepts these types with the sample's own sizes, made local.

        It fails the test for any accepted program that is no whole call's.
        """
        is_typed = False
        for sizes in size_choices(
            self.sizes, self.factors, lambda n, f: n // f if n % f == 0 else n
        ):
            program = Program(self.entry, self.sample, self.mesh, types, sizes)
            try:
                output_types = program.output_types(local_mode)
            except refusals:
                continue
            if (fault := program.fault(output_types, self.sizes)) is None:
                is_typed = True
            else:  # 4 heads of 8 in a shard may as well be 8 heads of 4
                others = size_choices(sizes, self.factors, lambda n, f: n * f)
                assert any(_is_right(program, output_types, s) for s in others), (
                    types,
                    sizes,
                    fault,
                )
        return is_typed


def _is_right(program, output_types, whole_sizes):
    try:
        return program.fault(output_types, whole_sizes) is None
    except (ValueError, RuntimeError):  # there is no such whole call
        return False


def with_invariant(types):
    """Yield the types with I for R in one input, for each, and then in all."""
    changed = [tuple("I" if t == "R" else t for t in of_input) for of_input in types]
    for i in range(len(types)):
        if changed[i] != types[i]:
            yield (*types[:i], changed[i], *types[i + 1 :])
    yield tuple(changed)


def meshes_for(name):
    """Shards are equal, so each prime that divides one of the sample's sizes is a mesh."""
    entry, sample = SAMPLES[name]
    sizes = {size for _, _, x in swept_tensors(entry, sample) for size in x.shape if size}
    others = [n for n in (3, 5, 7) if any(size % n == 0 for size in sizes)]
    return [(2,)] if entry.spec.communicates else [(n,) for n in (2, *others)]


@pytest.fixture
def most(pytestconfig):
    return 4000 if pytestconfig.getoption("full") else 12


def judge(sweep, most):
    of_rules = sweep.of_plain_rules()
    typed = [types for types in sweep.assignments(most) if sweep.is_typed(types)]
    assert [types for types in of_rules if types not in typed] == []
    variants = [other for types in typed for other in with_invariant(types)]
    for types in sweep.random.sample(variants, min(len(variants), most // 4)):
        sweep.is_typed(types)


@pytest.mark.parametrize("name", SAMPLES)
def test_on_one_axis(enabled, name, most):
    for mesh in meshes_for(name):
        judge(Sweep(name, mesh), most)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_on_two_axes(enabled, name, most):
    judge(Sweep(name, (2, 2)), min(most, 300))


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_in_local_mode(enabled, name):
    """The checker takes any function of a Varying tensor, so a wrong size reaches the op."""
    op_errors = (ValueError, RuntimeError)
    sweep = Sweep(name, (2,))
    for types in sweep.assignments(300):
        if not any(isinstance(t, int) for (t,) in types):
            sweep.is_typed(types, True, (SpmdTypeError, *op_errors))
    for types in sweep.of_plain_rules():
        is_varying = any(isinstance(t, int) for (t,) in types)
        if not (is_varying and ("P",) in types):  # only the dims tell if a term fits the shards
            assert sweep.is_typed(types, True, op_errors), types


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_without_the_bridge_no_wrong_program_is_accepted(name, most):
    """The checker then asks DTensor about each shard. It has many ways to refuse."""
    sweep = Sweep(name, (2,))
    for types in sweep.assignments(min(most, 300)):
        if any(isinstance(t, int) for (t,) in types):
            sweep.is_typed(types, refusals=Exception)


def test_a_wrong_type_is_seen():
    entry, sample = SAMPLES["rms_norm"]
    x, last = sample["input"], sample["input"].ndim - 1
    by_hidden_dim = Program(entry, sample, (2,), ((last,), (0,)), {})
    assert by_hidden_dim.fault([(last,), ("R",)], {}) == f"output 0 is not ({last},)"
    rows = next(dim for dim in range(last) if x.shape[dim] % 2 == 0)
    invariant_weight = Program(entry, sample, (2,), ((rows,), ("I",)), {})
    assert invariant_weight.fault([(rows,), (rows,)], {}) == "the gradient of gamma is not ['I']"
