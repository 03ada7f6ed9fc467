"""One step of AdamW for one parameter, in place. It works element by element, so every dim splits.

`out` is the parameter and its two moments. The op reads and writes all three, though its schema
does not say so, and so they are never redistributed: the gradient goes where they are.

The two powers are those of the previous step, `beta ** (step - 1)`. `max_grad_norm` is no norm, but
AMSGrad's running maximum of the second moment. The op only reads it, so the caller must update it.
torch_npu's overload without `out` always raises, and is not declared here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from npu_sharding.library import declare

from ._chips import Limit, float_dtypes, limits, ndim_between, strict_kernel
from ._common import Samples, TensorLike, require_floats, upcast

Results = tuple[Tensor, Tensor, Tensor]

adam_w = declare(
    "npu_apply_adam_w.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay,"
    " Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, Tensor? max_grad_norm,"
    " bool? amsgrad, bool? maximize, *, Tensor[] out) -> (Tensor, Tensor, Tensor)",
    "param m v",
)
adam_w.mutates("out")

# The spec


def _require_valid_call(
    grad: TensorLike,
    max_grad_norm: TensorLike | None,
    amsgrad: bool | None,
    out: Sequence[TensorLike],
) -> None:
    """`out` has three tensors, all are floats of one shape, and `amsgrad` has its maximum."""
    if len(out) != 3:
        raise ValueError(f"'out' has {len(out)} tensors. Pass out=(param, exp_avg, exp_avg_sq).")
    if amsgrad and max_grad_norm is None:
        raise ValueError(
            "'amsgrad' needs 'max_grad_norm'. Pass the running maximum of the second moment."
        )
    tensors = {"grad": grad, "max_grad_norm": max_grad_norm}
    tensors |= {f"out[{i}]": tensor for i, tensor in enumerate(out)}
    require_floats(**tensors)
    for name, tensor in tensors.items():
        if tensor is not None and tuple(tensor.shape) != tuple(out[0].shape):
            raise ValueError(
                f"'{name}' is {list(tensor.shape)}. Give it the parameter's shape, "
                f"{list(out[0].shape)}."
            )


def _states(out: Sequence[Tensor]) -> Results:
    """Return the states as they are, since an empty shard has nothing to update."""
    param, m, v = out
    return param, m, v


def _samples() -> Samples:
    scalars = {"beta1": 0.9, "beta2": 0.95, "lr": 0.1, "weight_decay": 0.1, "epsilon": 1e-8}
    powers = {"beta1_power": 0.9, "beta2_power": 0.95}
    tensors = {"grad": torch.randn(5, 6), "max_grad_norm": torch.rand(5, 6)}
    out = [torch.randn(5, 6), torch.randn(5, 6), torch.rand(5, 6)]
    return [{**scalars, **powers, **tensors, "amsgrad": True, "maximize": False, "out": out}]


adam_w.spec(
    "grad: *p, max_grad_norm?: *p, out: *p -> param: *p, m: *p, v: *p",
    split="p",
    requires=_require_valid_call,
    empty=_states,
    samples=_samples,
)

# The formula. It must return the states themselves, where `formula` could return copies.

adam_w.fake(_states)


@adam_w.reference
def _step(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: Tensor | None,
    amsgrad: bool | None,
    maximize: bool | None,
    out: Sequence[Tensor],
) -> Results:
    _require_valid_call(grad, max_grad_norm, amsgrad, out)
    param, m, v = map(upcast, out)
    grad = -upcast(grad) if maximize else upcast(grad)
    m = beta1 * m + (1 - beta1) * grad
    v = beta2 * v + (1 - beta2) * grad.square()
    v_max = torch.maximum(v, max_grad_norm) if amsgrad and max_grad_norm is not None else v
    denominator = (v_max / (1 - beta2_power * beta2)).sqrt() + epsilon
    param = param * (1 - lr * weight_decay) - lr * m / (1 - beta1_power * beta1) / denominator
    return out[0].copy_(param), out[1].copy_(m), out[2].copy_(v)


adam_w.no_derivative()

# The chips. torch_npu passes each scalar to the kernel in the dtype of the tensors.

_SCALARS = ("beta1_power", "beta2_power", "lr", "weight_decay", "beta1", "beta2", "epsilon")


def _rounded(scalar: float, dtype: torch.dtype) -> float:
    return torch.tensor(scalar, dtype=dtype, device="cpu").item()


def _has_one_dtype(
    grad: TensorLike, max_grad_norm: TensorLike | None, out: Sequence[TensorLike]
) -> bool:
    return all(tensor is None or tensor.dtype == grad.dtype for tensor in (max_grad_norm, *out))


def _keeps_betas_below_one(grad: TensorLike, beta1: float, beta2: float) -> bool:
    # torch rounds to nearest, and half of the gap below 1 is a quarter of `eps`.
    return not any(0 < 1 - beta <= torch.finfo(grad.dtype).eps / 4 for beta in (beta1, beta2))


limits(
    adam_w,
    float_dtypes("grad"),
    Limit("one dtype for all tensors", _has_one_dtype),
    Limit(
        "betas that the tensors' dtype does not round to 1, as bf16 does 0.999",
        _keeps_betas_below_one,
    ),
    ndim_between("grad", 1, 8, manual_only=True),
)


@strict_kernel(adam_w)
def _round_scalars(reference: Callable[..., Results], grad: Tensor, **call: float) -> Results:
    return reference(**{name: _rounded(call[name], grad.dtype) for name in _SCALARS})
