"""Which derivatives beyond the first backward pass are right, and which raise."""

from contextlib import nullcontext

import pytest
import torch
from support import wheels
from support.calls import CALLS, MAIN_CALLS, communicates, is_quantised, leaf, npu
from torch.autograd import forward_ad

from devtools.fake_mesh import fake_mesh, placed
from npu_sharding import SpecError, library
from npu_sharding._adapter import registry
from npu_sharding._adapter.autograd import AutogradKernel
from npu_sharding.op_specs._common import is_float

REFUSAL = r"npu.* has no [\w -]*(derivative|gradient)|derivative for .*npu.* is not implemented"
#: The derivative of each of these is a call of the same op. Any other's second derivative raises.
HAS_SECOND_DERIVATIVE = {
    "dtype_cast",
    "dtype_cast_backward",
    "grouped_matmul",
    "grouped_matmul.List",
}


def op_of(name):
    return name.partition(",")[0]


def first_output(result):
    return result[0] if isinstance(result, (tuple, list)) else result


def is_differentiable(name):
    """An op that writes to its input or communicates does not count, nor a quantised call."""
    if op_of(name).endswith(("_", ".out")):
        return False
    function, make = CALLS[name]
    tensors = make()
    if is_quantised(tensors) or communicates(name):
        return False
    return is_float(first_output(function(*tensors)).dtype)


def is_forward_only(name):
    return not any(t.requires_grad for t in CALLS[name].make())


ON_DTENSORS = [name for name in CALLS if is_differentiable(name)]
# On plain tensors, that call is torch's own loss.
ON_PLAIN_TENSORS = [name for name in ON_DTENSORS if name != "cross_entropy_loss, smoothed"]


def loss_of(name, mesh=None, power=1):
    """Return the sum of a power of a call's first output, as a function; and the inputs for it."""
    function, make = CALLS[name]
    # The finite differences need fp32, also where the chips take 16 bits only.
    args = [t.float() if t.is_floating_point() else t for t in make()]
    if not any(t.requires_grad for t in args):  # a call that has no derivative at all
        args[0].requires_grad_()
    args = [placed(mesh, t.detach()).requires_grad_(t.requires_grad) if mesh else t for t in args]
    positions = [i for i, t in enumerate(args) if t.requires_grad]

    def loss(*inputs):
        given = dict(zip(positions, inputs, strict=True))
        y = first_output(function(*(given.get(i, t) for i, t in enumerate(args)))).float()
        return y.sum() if power == 1 else y.pow(power).sum()

    return loss, [args[i] for i in positions]


def penalty(loss, inputs, create_graph):
    grads = torch.autograd.grad(loss(*inputs), inputs, create_graph=create_graph, allow_unused=True)
    return sum(grad.float().square().sum() for grad in grads if grad is not None)


def gradient_of_penalty(loss, inputs):
    # The zeros keep every input in the graph, so that a lost term raises no error of torch's.
    total = penalty(loss, inputs, True) + sum(0 * t.sum() for t in inputs)
    return torch.autograd.grad(total, inputs)


def direction(inputs):
    return [t.detach().sin() for t in inputs]


def slope_of_penalty(loss, inputs):
    """By finite differences."""
    pairs = list(zip(inputs, direction(inputs), strict=True))
    ahead = [t + 0.01 * step for t, step in pairs]
    behind = [t - 0.01 * step for t, step in pairs]
    return (penalty(loss, ahead, False) - penalty(loss, behind, False)).item() / 0.02


def assert_slope_is_right(loss, inputs):
    pairs = zip(gradient_of_penalty(loss, inputs), direction(inputs), strict=True)
    slope = sum((grad * step).sum() for grad, step in pairs)
    assert slope.item() == pytest.approx(slope_of_penalty(loss, inputs), rel=0.02, abs=1e-4)


def refused():
    return pytest.raises((RuntimeError, ValueError), match=REFUSAL)


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "plain") for name in ON_PLAIN_TENSORS] + [(name, "DTensor") for name in ON_DTENSORS],
)
def test_second_derivative(name, kind):
    with fake_mesh(1) if kind == "DTensor" else nullcontext() as mesh:
        loss, inputs = loss_of(name, mesh, power=2)
        if op_of(name) in HAS_SECOND_DERIVATIVE:
            assert_slope_is_right(loss, inputs)
        else:
            with refused():
                gradient_of_penalty(loss, inputs)


@pytest.mark.parametrize("name", [name for name in ON_PLAIN_TENSORS if name in MAIN_CALLS])
def test_second_derivative_of_a_sum(name):
    """The output's gradient is then a constant, so the inputs count only as saved tensors."""
    loss, inputs = loss_of(name)
    if op_of(name) in HAS_SECOND_DERIVATIVE:
        assert_slope_is_right(loss, inputs)
    elif is_forward_only(name) or abs(slope_of_penalty(loss, inputs)) > 1e-3:
        with refused():
            gradient_of_penalty(loss, inputs)
    else:
        pytest.skip("the gradient of this sum is a constant, so no term can be lost")


@pytest.mark.parametrize("name", ON_PLAIN_TENSORS)
def test_forward_mode_raises(name):
    loss, leaves = loss_of(name)
    inputs = tuple(t.detach() for t in leaves)
    with refused():
        torch.func.jvp(loss, inputs, inputs)
    with forward_ad.dual_level(), refused():
        loss(*(forward_ad.make_dual(t, t) for t in inputs))


def test_forward_mode_raises_on_dtensors_and_passes_tensors_without_a_tangent():
    with fake_mesh(1) as mesh, forward_ad.dual_level():
        x = placed(mesh, torch.zeros(2, 4))
        assert npu.npu_swiglu(x).to_local().tolist() == [[0, 0]] * 2
        with pytest.raises(NotImplementedError, match=r"forward-mode|sharding strategy"):
            npu.npu_swiglu(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("name", ON_PLAIN_TENSORS)
def test_func_grad(name):
    """It needs a derivative that is torch_npu's own, and that can be differentiated again."""
    loss, inputs = loss_of(name)
    detached = [t.detach() for t in inputs]
    if wheels.WHEEL and op_of(name) in ("dtype_cast", "confusion_transpose"):
        expected = torch.autograd.grad(loss(*inputs), inputs[0])[0]
        torch.testing.assert_close(torch.func.grad(loss)(*detached), expected)
    else:
        with refused():
            torch.func.grad(loss)(*detached)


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
        kernel = AutogradKernel(op, ["y"], lambda grad_y: returned(grad_y))
        library.impl("total", kernel.run, "Autograd")
        with pytest.raises(SpecError, match=message):
            op([leaf(2), leaf(2)], leaf(2)).sum().backward()


def test_save_if_refuses_a_name_that_the_derivative_does_not_ask_for():
    def derivative(grad_y, permuted_tokens):
        return {}

    op = library.declare(registry.entries[npu.npu_moe_token_unpermute.default].schema, "y")
    with pytest.raises(SpecError, match="Did you mean 'permuted_tokens'"):
        op.derivative(derivative, save_if={"permuted_token": lambda: False})


def add_norm_with_leaves():
    x, gamma = torch.randn(3, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    y = torch.ops.npu.npu_add_rms_norm(x, torch.zeros(3, 4), gamma)[0]
    return x, gamma, y, torch.nn.functional.rms_norm(x, [4], gamma, 1e-6)


@pytest.mark.parametrize("second", ["the same", "another", "the same, changed in place"])
def test_gradient_kept_from_one_pass_serves_only_the_same_output_gradient(second):
    x, gamma, y, expected = add_norm_with_leaves()
    grad = torch.randn(3, 4)
    torch.autograd.grad(y, x, grad, retain_graph=True)
    if second != "the same":
        grad = torch.randn(3, 4) if second == "another" else grad.mul_(2)
    torch.testing.assert_close(
        torch.autograd.grad(y, gamma, grad), torch.autograd.grad(expected, gamma, grad)
    )


def test_kept_gradient_is_dropped_if_its_alias_was_changed():
    """Both terms of the sum get one tensor as their gradient."""
    x1, x2 = torch.randn(2, 3, 4).requires_grad_().unbind()
    x1, x2, gamma, grad = x1 * 1, x2 * 1, torch.randn(4), torch.randn(3, 4)
    y = torch.ops.npu.npu_add_rms_norm(x1, x2, gamma)[0]
    (first,) = torch.autograd.grad(y, x1, grad, retain_graph=True)
    expected = first.clone()
    first.zero_()
    torch.testing.assert_close(torch.autograd.grad(y, x2, grad)[0], expected)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("(Tensor x) -> ()", "returns nothing"),
        ("(Tensor(a!) x) -> Tensor", "changes or returns 'x'"),
        ("(Tensor(a) x) -> Tensor(a)", "changes or returns 'x'"),
        ("(Tensor x, *, Tensor y) -> Tensor", "'y' is keyword-only"),
    ],
)
def test_helper_op_that_autograd_would_get_wrong_is_not_defined(schema, message):
    with pytest.raises(SpecError, match=message):
        library.helper_op(f"refused{schema}", torch.clone)
    assert not hasattr(torch.ops.npu_sharding, "refused")
