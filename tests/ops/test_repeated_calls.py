"""What earlier calls leave in the cache saves host time, and must change nothing else."""

import math
import random
from functools import partial

import pytest
import torch
from support import user_ops as my
from support.calls import npu, short_name
from support.placing import R, S
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_leaves

import npu_sharding
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding import Form, library
from npu_sharding._adapter import dtensors, handler, internals, ops, plan_cache, prepared, registry
from npu_sharding._adapter.autograd import AutogradKernel
from npu_sharding._adapter.direct_call import DirectCall
from npu_sharding._adapter.planner import global_call
from npu_sharding._notation.rules import REPLICATE, rules_of
from npu_sharding._notation.signature import get_item, set_items
from npu_sharding._planning.plan import Plan
from npu_sharding._tools.prove.samples import samples_of

ENTRIES = [e for op, e in registry.entries.items() if op.namespace == "npu"]


@pytest.fixture
def direct_runs(monkeypatch):
    runs, run = [], DirectCall.run
    monkeypatch.setattr(DirectCall, "run", lambda *args: runs.append(args) or run(*args))
    return runs


def fitting_placements(entry, sample):
    """Yield the inputs' placements under each rule that only calls the kernel on plain shards."""
    infos, count = entry.spec.infos(sample), len(entry.spec.signature.each_tensor(sample))
    for rule in rules_of(global_call(entry, infos, (2,), ((REPLICATE,),) * count).binding):
        plan = Plan(global_call(entry, infos, (2,), tuple((p,) for p in rule.inputs)), [rule])
        are_plain = all(p.kind != "P" and p.is_contiguous for p in rule.inputs)
        if are_plain and plan.why_invalid() is None and plan.only_calls_kernel:
            yield map(dtensors.to_placement, rule.inputs)


def on_mesh(mesh, signature, sample, placements):
    """The local tensors are contiguous, also where the whole one is a transposed view."""
    arguments, items = dict(sample), []
    tensors = signature.each_tensor(sample)
    for (name, index, whole), placement in zip(tensors, placements, strict=True):
        shard = distribute_tensor(whole.detach(), mesh, [placement], src_data_rank=None).to_local()
        layout = {"shape": whole.shape, "stride": whole.stride()}
        shard = shard.clone(memory_format=torch.contiguous_format)
        items.append((name, index, DTensor.from_local(shard, mesh, [placement], **layout)))
    set_items(arguments, items)
    return arguments


def described(value):
    if not isinstance(value, DTensor):
        return value
    bits = value.to_local().contiguous().flatten().view(torch.uint8).tolist()
    return value.shape, value.dtype, value.placements, bits


def results_of(entry, sample, mesh, placements):
    """Return the outputs, and the inputs that the op writes to."""
    signature = entry.spec.signature
    arguments = on_mesh(mesh, signature, sample, placements)
    outputs = entry.op(**arguments)
    written = [arguments[p.name] for p in signature.parameters.values() if p.mutated]
    return list(map(described, tree_leaves([outputs, written])))


class KernelInputs(ops.DispatchMode):
    """Records the shapes and strides that each `npu` kernel gets."""

    def __init__(self):
        super().__init__()
        self.layouts = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if func.namespace == "npu":
            self.layouts.append([(x.shape, x.stride()) for x in ops.tensors_in([args, kwargs])])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "entry",
    [entry for entry in ENTRIES if not entry.spec.communicates and samples_of(entry)],
    ids=lambda entry: short_name(entry.op),
)
def test_later_calls_equal_the_first(entry, direct_runs):
    for sample in samples_of(entry):
        for placements in map(list, fitting_placements(entry, sample)):
            with fake_mesh(2) as mesh:  # a new mesh has seen no call
                call = partial(results_of, entry, sample, mesh, placements)
                with KernelInputs() as first_inputs:
                    first = call()
                assert call() == first
                with KernelInputs() as later_inputs:  # under a mode, the call comes through DTensor
                    assert call() == first
            assert later_inputs.layouts == first_inputs.layouts
    assert direct_runs


def gradients_of(entry, sample, mesh, placements):
    """Return which outputs have a gradient, the outputs, and the inputs' gradients."""
    signature = entry.spec.signature
    arguments = on_mesh(mesh, signature, sample, placements)
    leaves = [
        get_item(arguments, name, index).requires_grad_()
        for name, index, whole in signature.each_tensor(sample)
        if whole.requires_grad
    ]
    outputs = tree_leaves(entry.op(**arguments))
    in_graph = [getattr(y, "requires_grad", False) for y in outputs]
    first = outputs[in_graph.index(True)]
    grads = torch.autograd.grad(first, leaves, first.detach(), allow_unused=True)
    return in_graph, *map(described, [*outputs, *grads])


def differentiable_samples(entry):
    is_backward = "grad" in entry.op.name() or "backward" in entry.op.name()
    samples = [] if entry.spec.communicates or is_backward else samples_of(entry)
    return [s for s in samples if any(x.requires_grad for x in ops.tensors_in(s))]


@pytest.mark.parametrize(
    "entry", list(filter(differentiable_samples, ENTRIES)), ids=lambda entry: short_name(entry.op)
)
def test_later_gradients_equal_the_first(entry, direct_runs):
    for sample in differentiable_samples(entry):
        for placements in map(list, fitting_placements(entry, sample)):
            with fake_mesh(2) as mesh:
                first = gradients_of(entry, sample, mesh, placements)
                assert gradients_of(entry, sample, mesh, placements) == first
    assert direct_runs


def op_with_slope(name):
    """Return an op whose gradient is 2, and an autograd kernel that makes it 3."""
    op = library.declare(f"{name}(Tensor input) -> Tensor", "y")
    if op.op is None:
        pytest.skip("beside torch_npu, declare only adopts its ops")
    op.spec("input: b -> y: b", split="b")
    op.formula(lambda input: 2 * input)
    op.derivative(lambda grad_y: {"input": 2 * grad_y})
    return op, AutogradKernel(op.op, ["y"], lambda grad_y: {"input": 3 * grad_y}).run


def slopes(op, mesh):
    x = placed(mesh, torch.ones(1), [S(0)]).requires_grad_()
    grads = [torch.autograd.grad(op(x), x, torch.ones_like(x))[0] for _ in range(3)]
    return [grad.to_local().item() for grad in grads]


needs_get_kernel = pytest.mark.skipif(not internals.get_kernel, reason="torch lacks get_kernel")


@needs_get_kernel
def test_later_recorded_calls_skip_dtensors_dispatch(monkeypatch):
    op, _ = op_with_slope("slope_kept")
    handled, handle = [], handler.handle
    monkeypatch.setattr(handler, "handle", lambda *args: handled.append(args) or handle(*args))
    with fake_mesh(2) as mesh:
        assert slopes(op, mesh) == [2, 2, 2]
    assert len(handled) == 1


@needs_get_kernel
@pytest.mark.filterwarnings("ignore:Warning only once")
def test_autograd_kernel_that_replaces_ours_runs_at_once():
    op, other_kernel = op_with_slope("slope_replaced")
    with fake_mesh(2) as mesh:
        assert slopes(op, mesh) == [2, 2, 2]
        with torch.library._scoped_library("npu", "IMPL") as other:
            other.impl(op.name, other_kernel, "AutogradCPU")
            assert slopes(op, mesh) == [3, 3, 3]
        assert slopes(op, mesh) == [2, 2, 2]


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_autograd_kernel_of_an_extension_runs_if_it_precedes_the_first_call():
    op, other_kernel = op_with_slope("slope_of_extension")
    with torch.library._scoped_library("npu", "IMPL") as other, fake_mesh(2) as mesh:
        other.m.impl(op.name, "AutogradCPU", other_kernel)  # as in C++, unknown to torch.library
        assert slopes(op, mesh) == [3, 3, 3]


def random_call(rng, mesh):
    """Sizes of 1 broadcast, small ones leave empty shards, and some fit no pattern."""

    def tensor(*shape, dim=None):
        placement = R if dim is None else S(dim)
        whole = torch.arange(math.prod(shape), dtype=torch.float32).view(shape)
        return distribute_tensor(whole, mesh, [placement], src_data_rank=None)

    rows, others = rng.choices([1, 2, 3, 4, 5, 8], k=2)
    batch = rng.choices([1, 2], k=rng.randrange(2))
    table = tensor(1, rng.choice([1, rows]), 1, 4, dim=rng.choice([None, 1]))
    return rng.choice(
        [
            (
                npu.npu_rms_norm,
                tensor(rows, *batch, others, dim=0),
                tensor(rng.choice([others, 4])),
            ),
            (npu.npu_rotary_mul, tensor(2, rows, others, 4, dim=1), table, table),
            (my.scale_rows, tensor(rows, others, dim=0), tensor(others)),
        ]
    )


def test_new_shape_gets_the_plan_that_it_would_get_first(monkeypatch):
    """Ranks have seen different calls, as in a pipeline, and must still choose alike."""
    cases = [
        Form("x: b d, w: d -> y: b d", when=lambda x: x.shape[0] > 4, split="b"),
        Form("x: b d, w: d -> y: b d", split="d"),
    ]
    npu_sharding.spec(my.scale_rows, cases)
    models_used, resized = [], prepared.resized
    monkeypatch.setattr(prepared, "resized", lambda *a: models_used.append(a) or resized(*a))

    def outcome(op, *args):
        try:
            with npu_sharding.debug.traffic() as traffic:
                outputs = tree_leaves(op(*args))
        except npu_sharding.ShardingError as error:
            return str(error)
        return traffic.total, [(y.shape, y.placements, y.to_local().shape) for y in outputs]

    rng = random.Random(0)
    with fake_mesh(4) as mesh:
        calls = [random_call(rng, mesh) for _ in range(150)]
        in_a_row = [outcome(*call) for call in calls]
        assert len(models_used) > 30
        for call, expected in zip(calls, in_a_row, strict=True):
            plan_cache.forget_plans()
            assert outcome(*call) == expected


def test_kernel_with_star_args_gets_the_local_call_each_time(direct_runs):
    def kernel(*args, whole, **kwargs):
        return my.head_means(*args, **kwargs) + whole["heads"]

    npu_sharding.spec(
        my.head_means, "x: b (n d) -> y: b n", split="n", sizes={"heads": "n"}, kernel=kernel
    )
    with fake_mesh(2) as mesh:
        x = placed(mesh, torch.tensor([[1.0, 3.0, 5.0, 7.0]]), [S(1)])
        for _ in range(2):
            assert my.head_means(x, 4).to_local().tolist() == [[6.0, 10.0]]
    assert len(direct_runs) == 1


def test_star_args_beside_named_arguments_is_refused():
    with pytest.raises(npu_sharding.SpecError, match="kernel= asks for 'args'"):
        npu_sharding.spec(my.head_means, "x: b d -> y: b ?", kernel=lambda x, *args, **kwargs: x)


@pytest.mark.parametrize("calls_itself", [False, True], ids=["custom_op", "Function"])
def test_later_calls_under_another_autograd_kernel_are_not_planned_again(calls_itself, monkeypatch):
    """The second kind of kernel calls the op anew, and so comes back through ours."""
    with torch.library._scoped_library("repeated", "FRAGMENT") as other, fake_mesh(2) as mesh:
        name = other.define(f"twice_{calls_itself}(Tensor x) -> Tensor")
        op = getattr(torch.ops.repeated, name).default
        other.impl(name, lambda x: 2 * x, "CompositeExplicitAutograd")

        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: op(x))
            backward = staticmethod(lambda ctx, grad: 3 * grad)

        def kernel(x):
            with internals.below_autograd():
                return Twice.apply(x)

        if calls_itself:
            other.impl(name, kernel, "Autograd")
        else:
            torch.library.register_autograd(op, Twice.backward, lib=other)
        npu_sharding.spec(op, "x: *b -> y: *b", split="b")
        planned, prepare = [], handler._prepare
        monkeypatch.setattr(handler, "_prepare", lambda *a: planned.append(a) or prepare(*a))
        assert slopes(op, mesh) == [3, 3, 3]
        assert len(planned) == 1
        registry.unregister(op)


@pytest.mark.parametrize("own_default", [-1, 0])
def test_kernel_gets_the_ops_default_whatever_its_own(own_default, direct_runs):
    with torch.library._scoped_library("repeated", "FRAGMENT") as other, fake_mesh(2) as mesh:
        name = other.define(f"plus_{-own_default}(Tensor x, int n=-1) -> Tensor")
        op = getattr(torch.ops.repeated, name).default
        npu_sharding.spec(op, "x: b -> y: b", split="b", kernel=lambda x, n=own_default: x + n)
        x = placed(mesh, torch.ones(1), [S(0)])
        assert [op(x).to_local().item() for _ in range(3)] == [0, 0, 0]
        registry.unregister(op)
    assert len(direct_runs) == 2


def test_equal_lists_of_other_types_get_plans_of_their_own():
    with torch.library._scoped_library("repeated", "FRAGMENT") as other, fake_mesh(2) as mesh:
        name = other.define("times(Tensor x, Scalar[] factors) -> Tensor")
        op = getattr(torch.ops.repeated, name).default
        other.impl(name, lambda x, factors: x * factors[1], "CompositeExplicitAutograd")
        only_ints = Form("x: b -> y: b", when=lambda factors: type(factors[1]) is int, split="b")
        npu_sharding.spec(op, [only_ints, Form("x: b -> y: b", split="")])
        x = placed(mesh, torch.ones(1), [S(0)])
        results = [op(x, factors).placements for factors in ([1, 2], [1, 2], [1, 2.0])]
        assert results == [(S(0),), (S(0),), (R,)]
        registry.unregister(op)


def test_kernel_runs_below_autograd_around_a_call_of_its_own_on_dtensors(direct_runs):
    """Both calls turn autograd's keys off, and each puts back what it found."""
    leaf, was_recorded = torch.ones(1, requires_grad=True), []

    def kernel(x, heads):
        npu.npu_swiglu(inner)
        was_recorded.append((leaf * 2).requires_grad)
        return my.head_means(x, heads)

    npu_sharding.spec(my.head_means, "x: b ? -> y: b ?", split="b", kernel=kernel)
    with fake_mesh(2) as mesh:
        x, inner = (placed(mesh, torch.ones(1, 4), [S(0)]) for _ in range(2))
        for _ in range(4):
            my.head_means(x, 2)
            assert (leaf * 2).requires_grad
    assert not any(was_recorded[-3:])
    assert len(direct_runs) >= 6
