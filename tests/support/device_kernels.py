"""CPU kernels that are as strict as the device's: they raise, or return NaN, where it would."""

import warnings
from contextlib import contextmanager

import torch

from npu_sharding._adapter import ops, registry


@contextmanager
def replaced_kernels(wrappers):
    """Run each named op as `wrapper(reference, arguments by name)`."""

    def kernel_for(operator, wrapper):
        signature = ops.signature_of(operator.op)

        def kernel(*args, **kwargs):
            call = signature.defaults | signature.name_arguments(args, kwargs)
            return wrapper(operator.reference, call)

        return kernel

    with torch.library._scoped_library("npu", "IMPL") as scoped, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, wrapper in wrappers.items():
            operator = registry.entries[getattr(torch.ops.npu, name).default]
            # torch refuses a second Python kernel for one key; its dispatcher stacks them.
            key = f"npu/{name}/CPU"
            torch.library._impls.discard(key)
            scoped.impl(name, kernel_for(operator, wrapper), "CPU")
        yield


def _require(condition, what):
    if not condition:
        raise RuntimeError(f"the device refuses {what}")


def _not_empty(reference, call):
    values = [v for value in call.values() for v in (value if isinstance(value, list) else [value])]
    unused = [call.get(name) for name in ("softmax_in", "grad_zloss", "lse_for_zloss")]
    tensors = [v for v in values if isinstance(v, torch.Tensor) and not any(v is u for u in unused)]
    _require(all(t.numel() for t in tensors), "an empty tensor")
    return reference(**call)


def _rotary(reference, call):
    x, table = call["input"], call["r1"]
    _require(x.ndim == table.ndim, "tables of another rank")
    kept = [
        {True, False} if n == 1 else {m == n}
        for n, m in zip(x.shape[:-1], table.shape, strict=False)
    ]
    listed = ["001", "101", "111", "010", "110", "100"] if x.ndim == 4 else ["10", "11"]
    fits = [all((c == "1") in k for c, k in zip(form, kept, strict=True)) for form in listed]
    _require(any(fits), "this broadcast")
    if (
        x.ndim == 4
        and call["rotary_mode"] == "half"
        and table.shape[:2] == (1, 1)
        and x.shape[1] > 1
    ):
        is_aligned = x.shape[3] // 2 * x.element_size() % 32 == 0
        _require(not is_aligned or x.shape[0] * x.shape[1] <= 8 * x.shape[2], "B * N > 8 * S")
    return _not_empty(reference, call)


def _rotary_backward(reference, call):
    dx, *tables = _rotary(reference, call)
    if not (call["r1"].requires_grad or call["r2"].requires_grad):
        tables = [table.fill_(torch.nan) for table in tables]
    return dx, *tables


def _unpermute(reference, call):
    slots = call["sorted_indices"]
    _require(torch.equal(slots.sort().values.long(), torch.arange(len(slots))), "these indices")
    return _not_empty(reference, call)


def _inner_unpermute(reference, call):
    y, saved = _unpermute(reference, call)
    return y, None if call["probs"] is None else saved


def _unpermute_grad(is_950):
    def kernel(reference, call):
        rows, probs = _unpermute(reference, call)
        _require(not is_950 or len(rows) == len(call["sorted_indices"]), "dropped slots")
        return rows, rows.new_full((), torch.nan) if probs is None else probs

    return kernel


def _swiglu(reference, call):
    _require(call["input"].is_contiguous(), "a strided input")
    return _not_empty(reference, call)


def _swiglu_backward(reference, call):
    _require(call["input"].shape[-1] * call["input"].element_size() % 64 == 0, "unaligned rows")
    return _swiglu(reference, call)


def _grouped_matmul(reference, call):
    x = call["x"][0]
    _require((x.t() if call["group_type"] == 2 else x).is_contiguous(), "this layout of x")
    return _not_empty(reference, call)


def device_kernels(is_950=False):
    refuse_empty = """npu_add_rms_norm npu_moe_token_permute npu_moe_token_permute_grad
        npu_moe_token_permute_grad_v2 npu_fusion_attention npu_fusion_attention_grad
        npu_cross_entropy_loss npu_cross_entropy_loss_backward"""
    return replaced_kernels(
        dict.fromkeys(refuse_empty.split(), _not_empty)
        | {
            "npu_rotary_mul": _rotary,
            "npu_rotary_mul_backward": _rotary_backward,
            "npu_moe_token_unpermute": _unpermute,
            "_npu_moe_token_unpermute": _inner_unpermute,
            "npu_moe_token_unpermute_grad": _unpermute_grad(is_950),
            "npu_moe_token_unpermute_grad_v2": _unpermute_grad(is_950),
            "npu_swiglu": _swiglu,
            "npu_swiglu_backward": _swiglu_backward,
            "npu_grouped_matmul": _grouped_matmul,
        }
    )
