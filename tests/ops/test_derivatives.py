"""Derivatives beyond the first backward pass are right or raise, and a faulty one is refused."""

from contextlib import nullcontext

import pytest
import torch
from support.calls import CALLS, leaf, npu
from torch.autograd import forward_ad

from devtools.fake_mesh import fake_mesh, placed
from npu_sharding import SpecError, library
from npu_sharding._adapter import registry
from npu_sharding._adapter.autograd import make_kernel

REFUSAL = r"npu.* has no [\w -]*(derivative|gradient)|derivative for .*npu.* is not implemented"
NAMES = [name for name in CALLS if "matmul_add" not in name]  # that call detaches its inputs


def loss_of(name, mesh=None):
    """Return a call's differentiable inputs, and a loss of them that is not linear."""
    function, make = CALLS[name]
    args = make()
    if not any(t.requires_grad for t in args):  # a call that has no derivative at all
        args[0].requires_grad_()
    args = [placed(mesh, t.detach()).requires_grad_(t.requires_grad) if mesh else t for t in args]
    places = [i for i, t in enumerate(args) if t.requires_grad]

    def loss(*inputs):
        given = dict(zip(places, inputs, strict=True))
        y = function(*(given.get(i, t) for i, t in enumerate(args)))
        return (y[0] if isinstance(y, (tuple, list)) else y).float().sum()

    return loss, [args[i] for i in places]


def penalty(loss, inputs, create_graph):
    grads = torch.autograd.grad(loss(*inputs), inputs, create_graph=create_graph, allow_unused=True)
    return sum(grad.float().square().sum() for grad in grads if grad is not None)


def unless_refused(compute):
    try:
        return compute()
    except (RuntimeError, ValueError) as error:
        refusal = error
    with pytest.raises(type(refusal), match=REFUSAL):
        raise refusal
    return None


@pytest.mark.parametrize("on_mesh", [False, True], ids=["plain", "DTensor"])
@pytest.mark.parametrize("name", NAMES)
def test_penalty_on_a_gradient_is_right_or_raises(name, on_mesh):
    with fake_mesh(1) if on_mesh else nullcontext() as mesh:
        loss, inputs = loss_of(name, mesh)

        def second():  # the zeros keep every input in the graph, so a lost term is silent
            total = penalty(loss, inputs, True) + sum(0 * t.sum() for t in inputs)
            return torch.autograd.grad(total, inputs)

        if (found := unless_refused(second)) is None:
            return
        steps = [torch.ones_like(t) * t.detach().sin() for t in inputs]
        ends = [[t + h * d for t, d in zip(inputs, steps, strict=True)] for h in (0.01, -0.01)]
        slope = (penalty(loss, ends[0], False) - penalty(loss, ends[1], False)) / 0.02
        along = sum((g * d).sum() for g, d in zip(found, steps, strict=True))
        assert along.item() == pytest.approx(slope.item(), rel=0.02, abs=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_forward_mode_is_right_or_raises(name):
    loss, leaves = loss_of(name)
    inputs = tuple(t.detach() for t in leaves)

    def by_duals():
        with forward_ad.dual_level():
            dual = loss(*(forward_ad.make_dual(t, t) for t in inputs))
            return forward_ad.unpack_dual(dual).tangent.clone()

    for compute in (lambda: torch.func.jvp(loss, inputs, inputs)[1], by_duals):
        if (found := unless_refused(compute)) is not None:
            grads = torch.autograd.grad(loss(*leaves), leaves, materialize_grads=True)
            expected = sum((g * t).sum() for g, t in zip(grads, inputs, strict=True))
            assert found.item() == pytest.approx(expected.item(), rel=1e-3)


def test_forward_mode_raises_on_dtensors_and_passes_tensors_without_a_tangent():
    with fake_mesh(1) as mesh, forward_ad.dual_level():
        x = placed(mesh, torch.zeros(2, 4))
        assert npu.npu_swiglu(x).to_local().tolist() == [[0, 0]] * 2
        with pytest.raises(NotImplementedError, match=r"forward-mode|sharding strategy"):
            npu.npu_swiglu(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("name", NAMES)
def test_func_grad_is_right_or_raises(name):
    loss, inputs = loss_of(name)
    found = unless_refused(lambda: torch.func.grad(loss)(*(t.detach() for t in inputs)))
    if found is not None:
        torch.testing.assert_close(found, torch.autograd.grad(loss(*inputs), inputs[0])[0])


@pytest.mark.parametrize("cast", [npu.npu_dtype_cast, npu._npu_dtype_cast])
def test_cast_has_a_second_derivative(cast):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    (slope,) = torch.autograd.grad(cast(x, torch.float16).pow(3).sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].tolist() == [6, 12]


@pytest.mark.parametrize("cast", [npu.npu_dtype_cast, npu._npu_dtype_cast])
def test_cast_saves_nothing_and_so_takes_a_second_backward_pass(cast):
    y = cast(x := leaf(2), torch.float16)
    for weight in (2, 3):
        assert torch.autograd.grad(y, x, torch.full_like(y, weight))[0].tolist() == [weight] * 2


def test_write_that_would_cut_a_gradient_raises():
    x = leaf(3) * 2
    npu.npu_dtype_cast_(x, torch.ones(3))
    with pytest.raises(RuntimeError, match=REFUSAL):
        x.sum().backward()


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda g: {"xs": [g, g], "weight": g}, "'weight', which is no tensor input"),
        (lambda g: {"xs": [g], "w": g}, "no list of 2 for 'xs'"),
        (lambda g: {"xs": g}, "no list of 2 for 'xs'"),
        (lambda g: (g, g), "returns tuple"),
    ],
)
def test_derivative_that_does_not_fit_the_inputs_is_an_error(returned, message):
    with torch.library._scoped_library("faulty", "FRAGMENT") as library:
        library.define("total(Tensor[] xs, Tensor w) -> Tensor")
        library.impl("total", lambda xs, w: sum(xs) + w, "CPU")
        op = torch.ops.faulty.total.default
        library.impl("total", make_kernel(op, ["y"], lambda grad_y: returned(grad_y)), "Autograd")
        with pytest.raises(SpecError, match=message):
            op([leaf(2), leaf(2)], leaf(2)).sum().backward()


def test_save_if_refuses_a_name_that_the_derivative_does_not_ask_for():
    def derivative(grad_y, permuted_tokens):
        return {}

    op = library.declare(registry.entries[npu.npu_moe_token_unpermute.default].schema, "y")
    with pytest.raises(SpecError, match="Did you mean 'permuted_tokens'"):
        op.derivative(derivative, save_if={"permuted_token": lambda: False})
