"""What each chip takes: the one place for each op's limits. docs/chips.md lists them.

They are read from the vendor's manuals and sources; none was measured on an NPU. An op's function
yields pairs: whether the call keeps a limit, and that limit in words. It gets the op's arguments,
with tensors or with `TensorInfo`; a limit on strides or values applies to tensors only.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..attention.call import Window, has_compressed_alibi, lengths

CHIPS = ("A2", "A3", "950")
Limits = Iterator[tuple[Any, str]]
_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32)
#: For each op whose CPU and CUDA kernels are strict now, the chip that they stand for.
strict_chips: dict[str, str] = {}
_of_op: dict[str, Callable[..., Limits]] = {}


def broken_limit(chip: str, op: str, call: Mapping[str, Any]) -> str | None:
    """Name the first limit that this call breaks. `op` is a name in `torch.ops.npu`."""
    limits = _of_op[op](chip, **call) if op in _of_op else ()
    return next((text for is_kept, text in limits if not is_kept), None)


def refusal(chip: str, op: str, call: Mapping[str, Any], what: str = "this call") -> str | None:
    """Return the error's text for a call that breaks a limit."""
    if (limit := broken_limit(chip, op, call)) is None:
        return None
    got = ", ".join(
        f"{name} {str(t.dtype).removeprefix('torch.')} {list(t.shape)}"
        for name, value in call.items()
        for t in (value[:2] if isinstance(value, (list, tuple)) else [value])
        if hasattr(t, "shape")
    )
    return f"npu::{op}: Ascend {chip} refuses {what}. It takes {limit}. Got {got}."


def missing_feature(
    chip: str | None, cann: tuple[int, ...] | None, op: str, call: Mapping[str, Any]
) -> str | None:
    """Say why this chip or this version of CANN cannot run a call that others can."""
    if op.startswith("npu_fusion_attention") and call.get("sink") is not None:
        feature, since = "attention's 'sink'", (8, 5)
    elif op == "npu_moe_token_unpermute_grad_v2" and call["permuted_tokens"] is None:
        feature, since = "a call without 'permuted_tokens'", (9, 1)
    else:
        return None
    if chip == "950":
        return f"{feature} needs Ascend A2 or A3."
    if cann and cann < since:
        return "{} needs CANN {}.{}, and this is {}.{}.".format(feature, *since, *cann)
    return None


def _limits(*ops: str) -> Callable[[Callable[..., Limits]], Callable[..., Limits]]:
    def attach(function: Callable[..., Limits]) -> Callable[..., Limits]:
        _of_op.update(dict.fromkeys(ops, function))
        return function

    return attach


def _floats(*tensors: Any) -> tuple[bool, str]:
    return all(t is None or t.dtype in _FLOATS for t in tensors), "fp16, bf16 or fp32"


def _filled(*tensors: Any) -> tuple[bool, str]:
    return all(t is None or 0 not in t.shape for t in tensors), "no empty tensor"


def _rank(tensor: Any, least: int, most: int = 8) -> tuple[bool, str]:
    return least <= tensor.ndim <= most, f"an input of {least} to {most} dims"


@_limits("npu_rms_norm", "npu_rms_norm_backward")
def _rms_norm(chip: str, input: Any, gamma: Any, rstd: Any = None, **_: Any) -> Limits:
    yield _floats(input)
    yield _rank(input, 2)
    yield gamma.dtype in (input.dtype, torch.float32), "a gamma in the input's dtype, or in fp32"
    yield rstd is None or rstd.dtype == torch.float32, "an fp32 rstd"
    yield rstd is None or gamma.ndim <= 7, "a gamma of at most 7 dims"


@_limits("npu_gemma_rms_norm")
def _gemma_rms_norm(chip: str, input: Any, gamma: Any, **_: Any) -> Limits:
    yield _floats(input)
    yield _rank(input, 1)
    yield gamma.dtype == input.dtype, "a gamma in the input's dtype"


@_limits("npu_add_rms_norm")
def _add_rms_norm(chip: str, x1: Any, gamma: Any, **_: Any) -> Limits:
    yield from _gemma_rms_norm(chip, x1, gamma)
    yield _filled(x1)


#: For each layout of rotary's input, its tables. `interleave` takes the first only.
_TABLES = {
    "BNSD": ("11SD", "B1SD", "BNSD"),
    "BSND": ("1S1D", "BS1D", "BSND"),
    "SBND": ("S11D", "SB1D", "SBND"),
    "TND": ("T1D", "TND"),
}


@_limits("npu_rotary_mul", "npu_rotary_mul_backward")
def _rotary(chip: str, input: Any, r1: Any, r2: Any, rotary_mode: str, **call: Any) -> Limits:
    yield _floats(input, r1, r2)
    yield _rank(input, 3, 4)
    yield _filled(input)
    if chip == "950":
        yield input.shape[-1] <= 1024, "a last dim of at most 1024"
        yield call.get("rotate") is None, "no 'rotate' matrix"
        return
    yield rotary_mode in ("half", "interleave"), "the modes 'half' and 'interleave'"
    yield input.shape[-1] < 896, "a last dim below 896"
    readings = [  # no argument names the layout, and dims of size 1 can fit several
        (size, table)
        for layout, tables in _TABLES.items()
        if len(layout) == input.ndim
        for size in [{"B": 1} | dict(zip(layout, input.shape, strict=True))]
        for table in (tables if rotary_mode == "half" else tables[:1])
        if tuple(r1.shape) == tuple(size.get(dim, 1) for dim in table)
    ]
    listed = (
        f"{'/'.join(t if rotary_mode == 'half' else t[:1])} for {x}" for x, t in _TABLES.items()
    )
    yield readings, f"these tables in mode '{rotary_mode}': {', '.join(listed)}"
    learns = r1.requires_grad or r2.requires_grad
    verdicts = [
        list(_rotary_sizes(size, table, input.dtype, rotary_mode, "grad" in call, learns))
        for size, table in readings
    ]
    if not any(all(is_kept for is_kept, _ in verdict) for verdict in verdicts):
        yield from verdicts[0]


def _rotary_sizes(
    size: dict[str, int], table: str, dtype: torch.dtype, mode: str, backward: bool, learns: bool
) -> Limits:
    rows = size["B"] * size["N"]
    if mode == "interleave":
        yield rows < 1000, "B * N below 1000"
        return
    yield max(size["B"], size["N"]) < 1000, "B and N below 1000"
    yield not (backward and learns) or rows <= 1024, "B * N up to 1024 for the tables' gradients"
    if table == "B1SD" and backward and min(size["B"], size["N"]) > 1:
        yield size["B"] < size["S"], "B1SD tables in the backward op only if B < S"
    if rows > 1 and (table == "11SD" or (table == "B1SD" and size["B"] == 1)):
        if size["D"] // 2 * dtype.itemsize % 32 == 0:
            yield rows <= 8 * size["S"], "11SD tables only if B * N <= 8 * S"
        elif size["D"] < 80:  # the sequence is spread over 48 cores at most
            fits = 2 * rows <= math.ceil(size["S"] / 48)
            yield fits, "11SD tables, at this D, only if 2 * B * N <= ceil(S / 48)"


@_limits("npu_swiglu", "npu_swiglu_backward")
def _swiglu(chip: str, input: Any, grad_output: Any = None, **_: Any) -> Limits:
    yield _floats(input, grad_output)
    yield _rank(input, 1)
    yield _filled(input)
    yield not isinstance(input, Tensor) or input.is_contiguous(), "a contiguous input"
    if grad_output is not None and isinstance(input, Tensor):  # a shard is padded to fit
        yield input.shape[-1] * input.dtype.itemsize % 64 == 0, "rows of a multiple of 64 bytes"


@_limits("npu_gelu", "npu_gelu_backward")
def _gelu(chip: str, input: Any, grad_output: Any = None, **_: Any) -> Limits:
    yield _floats(input, grad_output)


@_limits("fast_gelu", "npu_fast_gelu", "npu_fast_gelu_backward")
def _fast_gelu(chip: str, input: Any, **_: Any) -> Limits:
    yield _floats(input)
    yield _rank(input, 0)


@_limits("npu_geglu", "npu_geglu_grad")
def _geglu(chip: str, input: Any, **_: Any) -> Limits:
    yield _floats(input)
    yield _rank(input, 1)


@_limits("npu_scaled_masked_softmax", "npu_scaled_masked_softmax_backward")
def _masked_softmax(chip: str, **call: Any) -> Limits:
    x = call["x"] if "x" in call else call["y"]
    yield _floats(x)
    yield _filled(x)
    fits = x.ndim > 1 and all(n % 32 == 0 and n <= 4096 for n in x.shape[-2:])
    yield fits, "two last dims that are multiples of 32, up to 4096"


def _slots(count: int, top_k: int) -> Limits:
    yield top_k <= 512, "a top-k of at most 512"
    yield count < 2**24 - 1, "fewer than 16777215 pairs of token and expert"


@_limits("npu_moe_token_permute")
def _permute(chip: str, tokens: Any, indices: Any, **_: Any) -> Limits:
    yield tokens.dtype in (*_FLOATS, torch.int8), "fp16, bf16, fp32 or int8"
    yield _filled(tokens, indices)
    yield from _slots(math.prod(indices.shape), math.prod(indices.shape[1:]))
    if isinstance(indices, Tensor) and not indices.is_floating_point():
        ends = torch.iinfo(indices.dtype)
        ids = indices[(indices != ends.min) & (indices != ends.max)]
        yield ((ids >= 0) & (ids < 2**24 - 1)).all(), "expert ids from 0 to 16777214"


@_limits("npu_moe_token_permute_grad", "npu_moe_token_permute_grad_v2")
def _permute_grad(chip: str, grad_permuted_tokens: Any, sorted_indices: Any, **call: Any) -> Limits:
    yield _floats(grad_permuted_tokens)
    yield _filled(grad_permuted_tokens, sorted_indices)
    top_k = call["num_topK"] if "num_topK" in call else math.prod(call["indices"].shape[1:])
    yield from _slots(math.prod(sorted_indices.shape), top_k)


@_limits("npu_moe_token_unpermute", "_npu_moe_token_unpermute")
def _unpermute(
    chip: str, permuted_tokens: Any, sorted_indices: Any, probs: Any, **_: Any
) -> Limits:
    yield _floats(permuted_tokens, probs)
    yield _filled(permuted_tokens, sorted_indices, probs)
    count = math.prod(sorted_indices.shape)
    yield from _slots(count, 1 if probs is None else math.prod(probs.shape[1:]))
    if isinstance(sorted_indices, Tensor):
        rows = sorted_indices.flatten().sort().values
        is_order = (rows == torch.arange(count, device=rows.device)).all()
        yield is_order, "sorted_indices that hold each number below their length once"


@_limits("npu_moe_token_unpermute_grad", "npu_moe_token_unpermute_grad_v2")
def _unpermute_grad(chip: str, grad_unpermuted_tokens: Any, **call: Any) -> Limits:
    yield from _unpermute(chip, grad_unpermuted_tokens, call["sorted_indices"], call["probs"])
    saved = call["permuted_tokens"]
    rows = call["permuted_tokens_size_0"] if "permuted_tokens_size_0" in call else saved.shape[0]
    yield rows > 0, "no empty tensor"
    yield (call.get("permuted_tokens_dtype") or saved.dtype) in _FLOATS, "fp16, bf16 or fp32"
    if chip == "950":
        yield saved is not None, "'permuted_tokens', also without 'probs'"
        yield rows == call["sorted_indices"].shape[0], "no dropped slots: a row for each index"


def _routing_map(rows: Any, routing_map: Any, count: int, tokens: int, pads: bool) -> Limits:
    yield _floats(rows)
    yield _filled(rows, routing_map)
    is_map = routing_map is None or routing_map.dtype in (torch.bool, torch.int8)
    yield is_map, "a bool or int8 routing_map"
    yield pads or count < 512 * tokens, "a top-k below 512"


@_limits("npu_moe_token_permute_with_routing_map")
def _permute_by_map(chip: str, tokens: Any, routing_map: Any, **call: Any) -> Limits:
    count, pads = call["num_out_tokens"] or 0, call["drop_and_pad"]
    yield from _routing_map(tokens, routing_map, count, tokens.shape[0], pads)


@_limits("npu_moe_token_permute_with_routing_map_grad")
def _permute_by_map_grad(chip: str, probs_grad: Any, routing_map: Any, **call: Any) -> Limits:
    rows, tokens = call["permuted_token_out_grad"], call["tokens_num"]
    yield from _routing_map(rows, routing_map, rows.shape[0], tokens, call["drop_and_pad"])
    yield probs_grad is None or probs_grad.dtype == rows.dtype, "both gradients in one dtype"


@_limits(
    "npu_moe_token_unpermute_with_routing_map",
    "_npu_moe_token_unpermute_with_routing_map",
    "npu_moe_token_unpermute_with_routing_map_grad",
)
def _unpermute_by_map(chip: str, routing_map: Any, restore_shape: Any, **call: Any) -> Limits:
    rows = call.get("unpermuted_tokens_grad", call["permuted_tokens"])
    count = call["out_index" if "out_index" in call else "sorted_indices"].shape[0]
    yield from _routing_map(rows, routing_map, count, restore_shape[0], call["drop_and_pad"])


def _is_transposed(tensor: Any) -> bool:
    is_matrix = isinstance(tensor, Tensor) and tensor.ndim > 1 and not tensor.is_contiguous()
    return is_matrix and tensor.stride()[-2:] == (1, tensor.shape[-2])


@_limits("npu_grouped_matmul")
def _grouped_matmul(chip: str, x: Any, weight: Any, bias: Any, **call: Any) -> Limits:
    if not x or not all(t.dtype.is_floating_point and t.dtype.itemsize > 1 for t in x + weight):
        return  # quantised, which the reference does not cover
    yield _floats(*x, *weight)
    wanted = torch.float16 if x[0].dtype == torch.float16 else torch.float32
    yield all(b.dtype == wanted for b in bias or ()), "an fp16 bias beside fp16, else an fp32 one"
    yield max(len(x), len(weight)) <= 128, "at most 128 tensors in a list"
    innermost = [t.shape[-2 if _is_transposed(t) else -1] for t in x + weight if t.ndim]
    yield max(innermost, default=0) < 65536, "innermost dims below 65536"
    if (groups := call["group_list"]) is not None:
        is_list = isinstance(groups, list)
        count = len(groups) if is_list else math.prod(groups.shape[:1])
        yield call["group_type"] != -1, "no group_list with group_type=-1"
        yield count <= 1024, "at most 1024 groups"
        fits = count != 1 or not (is_list or call["group_list_type"] == 1)
        yield fits, "a single group only as a tensor of cumulative ends"
    if call["group_type"] != 2:
        yield not any(map(_is_transposed, x)), "no transposed view as 'x'"
    elif isinstance(x[0], Tensor) and x[0].numel():
        yield x[0].stride() == (1, x[0].shape[0]), "an 'x' with strides (1, rows) for group_type=2"


@_limits("npu_grouped_matmul.List")
def _grouped_matmul_by_list(chip: str, **call: Any) -> Limits:
    yield all(t.dtype != torch.float32 for t in call["x"]), "no fp32 in this overload"
    yield all(t.ndim == 2 for t in call["weight"]), "2-D weights in this overload"
    yield from _grouped_matmul(chip, **call | {"group_type": None})


@_limits("npu_grouped_matmul_add_")
def _grouped_matmul_add(chip: str, input: Any, x: Any, weight: Any, **call: Any) -> Limits:
    yield x.dtype in _HALVES and weight.dtype in _HALVES, "'x' and 'weight' in fp16 or bf16"
    yield input.dtype == torch.float32, "an fp32 input"
    is_read = chip == "950" or not call.get("group_list_type")
    yield is_read, "cumulative ends only: it would ignore group_list_type"


@_limits("npu_fusion_attention", "npu_fusion_attention_grad")
def _attention(chip: str, query: Any, key: Any, value: Any, head_num: int, **call: Any) -> Limits:
    layout, mode, heads = call["input_layout"].upper(), call["sparse_mode"], head_num
    pse, mask, sink = call["pse"], call["atten_mask"], call.get("sink")
    yield _floats(query)
    yield _filled(query, key, value)
    yield 1 <= heads <= 256, "1 to 256 heads"
    yield 0 < call["keep_prob"] <= 1, "a keep_prob above 0, and at most 1"
    yield call["padding_mask"] is None, "no padding_mask"
    known = layout in ("BSH", "SBH", "BSND", "BNSD", "TND")
    known = known and all(t.ndim == len(layout) for t in (query, key, value))
    yield known, "tensors in the layout BSH, SBH, BSND, BNSD or TND"
    width = query.shape[-1] // (heads if "H" in layout else 1)
    yield width <= 768, "a head width of at most 768"
    yield value.shape[-1] <= key.shape[-1], "values no wider than the keys"
    yield query.dtype != torch.float32 or width % 4 == 0, "fp32 heads of a width that 4 divides"
    yield mode not in ((5,) if layout == "TND" else (7, 8)), f"no sparse_mode {mode} in {layout}"
    if sink is not None:
        yield chip != "950" or "dy" in call, "no sink: it would drop it in silence"
        yield sink.dtype == torch.float32 and tuple(sink.shape) == (heads,), "an fp32 sink of [N]"
    yield pse is None or pse.dtype == query.dtype, "a pse in the query's dtype"
    yield mask is None or mask.dtype in (torch.bool, torch.uint8), "a bool or uint8 mask"
    if sequences := lengths(call | {"query": query, "key": key}):
        longest = tuple(max(counts) for counts in zip(*sequences, strict=True))
        fits = mask is None or mask.ndim != 4 or tuple(mask.shape[2:]) == longest
        yield fits, "a 4-D mask only if it ends in the call's own [Sq, Skv]"
        rows = (Window.of(call, *counts).rows_with_keys(*counts) for counts in sequences)
        yield any(start < stop for start, stop in rows), "a window that holds a key"
    if mask is not None and mode in (2, 3, 4, 6, 7, 8):
        template = (3072 if mode == 6 else 2048, 2048)
        fits = tuple(mask.shape) in (template, (1, 1, *template))
        yield fits, f"a mask of {list(template)} in sparse_mode {mode}"
        mask = None
    if layout == "TND":
        yield mask is None or mask.ndim == 2, "a 2-D mask in TND"
        return
    batch, at = query.shape[layout.index("B")], layout.index("S")
    s, t = query.shape[at], key.shape[at]
    shapes = (s, t), (1, 1, s, t), (batch, 1, s, t), (batch, heads, s, t)
    fits = mask is None or tuple(mask.shape) in shapes
    yield fits, "a mask of [Sq, Skv], [1, 1, Sq, Skv], [B, 1, Sq, Skv] or [B, N, Sq, Skv]"
    if has_compressed_alibi(query=query, **call):
        yield s == t, "a pse of 1024 rows only for as many keys as queries"
        s = 1024
    biases = (batch, heads, s, t), (batch, heads, 1, t), (1, heads, s, t)
    fits = pse is None or tuple(pse.shape) in biases
    yield fits, "a pse of [B, N, Sq, Skv], [B, N, 1, Skv] or [1, N, Sq, Skv]"


@_limits("npu_fusion_attention_v3", "npu_fusion_attention_grad_v3")
def _attention_v3(chip: str, **call: Any) -> Limits:
    ends = [call["actual_seq_qlen"], call["actual_seq_kvlen"]]
    yield all(e.is_cpu for e in ends if isinstance(e, Tensor)), "the sequences' ends on the CPU"
    yield from _attention(chip, **call)


@_limits("npu_cross_entropy_loss", "npu_cross_entropy_loss_backward")
def _cross_entropy(chip: str, target: Any, weight: Any, **call: Any) -> Limits:
    logits = call["input"] if "input" in call else call["log_prob"]
    yield _floats(logits)
    yield _filled(logits)
    yield math.prod(target.shape) <= 200000, "at most 200000 rows"
    yield weight is None or weight.dtype == torch.float32, "an fp32 weight"
