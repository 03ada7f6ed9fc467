"""The v2 ops of fused attention. They shard as the ops in `spec.py` do, which says why.

They add two things:

- The rope parts, whose product is added to the scores. They lie as the query and the key do, and
  their heads have the width `r`.
- `pse_type`. With 0, `pse` is added after the scale. With 2 or 3 it is a slope for each head. The
  kernel then needs as many keys as queries, so the queries do not split.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor

from npu_sharding import Form, Part
from npu_sharding.library import declare

from .._common import Call, TensorLike, leaf
from . import formula, shards
from .call import has_slopes
from .dropout import has_dropout
from .formula import Grads, Outputs
from .spec import (
    BACKWARD_CASES,
    FORWARD_CASES,
    FORWARD_NAMES,
    MODES_WITH_OWN_MASK,
    PACKED_LAYOUT,
    SHARED_OPTIONS,
    for_version,
    pse_needs_grad,
    samples,
)

attention_v2 = declare(
    "npu_fusion_attention_v2(Tensor query, Tensor key, Tensor value, int head_num,"
    " str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,"
    " Tensor? query_rope=None, Tensor? key_rope=None, float scale=1., float keep_prob=1.,"
    " int pre_tokens=2147483647, int next_tokens=2147483647, int inner_precise=0,"
    " int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None,"
    " int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, int pse_type=1,"
    ' int[]? q_start_idx=None, int[]? kv_start_idx=None, str softmax_layout="",'
    " Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int offset=0)"
    " -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    "y softmax_max softmax_sum softmax_in used_seed used_offset numels",
)
attention_grad_v2 = declare(
    "npu_fusion_attention_grad_v2(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,"
    " str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,"
    " Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None,"
    " Tensor? attention_in=None, Tensor? query_rope=None, Tensor? key_rope=None,"
    " float scale_value=1., float keep_prob=1., int pre_tokens=2147483647,"
    " int next_tokens=2147483647, int inner_precise=0, int seed=0, int offset=0, int numels=0,"
    " int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None,"
    " int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, int pse_type=1,"
    ' int[]? q_start_idx=None, int[]? kv_start_idx=None, str softmax_layout="",'
    " Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    "dq dk dv dpse dq_rope dk_rope dsink",
)

_POSITIONAL = "query", "key", "value", "head_num", "input_layout"
_BACKWARD_POSITIONAL = "query", "key", "value", "dy", "head_num", "input_layout"

# The specs


def _has_slopes(pse: TensorLike | None, pse_type: int) -> bool:
    """`pse` is a slope for each head."""
    return has_slopes({"pse": pse, "pse_type": pse_type})


def _has_slopes_and_own_mask(pse: TensorLike | None, pse_type: int, sparse_mode: int) -> bool:
    """`pse` is a slope for each head, and the mask is no template."""
    return _has_slopes(pse, pse_type) and sparse_mode in MODES_WITH_OWN_MASK


def _attend_by_pieces(part: Part, whole: Call, **local: object) -> tuple[Tensor | int, ...]:
    """Call the op on each range of this rank's queries, with the keys that the range sees."""
    return shards.forward(attention_v2, part, whole, local)


def _differentiate_by_pieces(part: Part, whole: Call, **local: object) -> Grads:
    """Call the op on each range of this rank's queries, and add up the keys' gradients."""
    return shards.backward(attention_grad_v2, part, whole, local)


@shards.changes_no_tensor
def _with_global_count(*args: Any, whole: Call, **kwargs: Any) -> Outputs:
    """Return the whole call's number of scores as `numels`, and not this rank's."""
    query = args[0] if args else kwargs["query"]
    if not query.is_meta:
        return shards.with_global_count(attention_v2.op(*args, **kwargs), whole)
    # torch_npu's Meta kernel has the wrong shapes in most layouts. `whole` gives the defaults.
    local = whole | dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    return shards.with_global_count(formula.forward_fake(**local), whole)


@shards.changes_no_tensor
def _gradients(*args: Any, whole: Call, **kwargs: Any) -> Grads:
    """Call the op, but never torch_npu's Meta kernel for it, which raises."""
    query = args[0] if args else kwargs["query"]
    if not query.is_meta:
        return attention_grad_v2.op(*args, **kwargs)
    local = whole | dict(zip(_BACKWARD_POSITIONAL, args, strict=False)) | kwargs
    return formula.backward_fake(**local)


def _refuse_dropout() -> NoReturn:
    """Raise, since the ranks' replicas of the output could differ."""
    shards.refuse_dropout(attention_v2)


def _with_pse_gradient(**local: object) -> Grads:
    """Compute the gradient of `pse` by the formula, since the chips never write it."""
    return shards.with_pse_gradient(attention_grad_v2, local)


def _cases(of_first_version: list[Form], is_forward: bool) -> list[Form]:
    """Return two cases for slopes, and then those in `spec.py`. All have the rope parts."""
    cases = []
    for case in of_first_version:
        b = "" if case.layouts is PACKED_LAYOUT else "b "
        changes = {
            "sink?:": f"query_rope?: <{b}s (n g) r>, key_rope?: <{b}t n r>, sink?:",
            "grad(sink)": "grad(query_rope), grad(key_rope), grad(sink)",
        }
        run = _attend_by_pieces if is_forward else _differentiate_by_pieces
        cases.append(for_version(case, run, changes))

    # Those for compressed ALiBi come first, with the call's own mask and with a template.
    own_mask, template = cases[:2]
    return [
        _for_slopes(own_mask, _has_slopes_and_own_mask),
        _for_slopes(template, _has_slopes),
        *cases,
    ]


def _for_slopes(case: Form, when: Callable[..., bool]) -> Form:
    pattern = case.pattern.replace("pse?: #b (n g) ? t", "pse: #b (n g)")
    return replace(case, pattern=pattern, when=when, body=None)


def _samples() -> list[Call]:
    own_mask, window, packed, with_sink = samples(ends=list)
    window["pre_tokens"], window["next_tokens"] = map(window.pop, ("pre_tockens", "next_tockens"))
    return [
        own_mask,
        window | {"query_rope": leaf(1, 3, 4, 2), "key_rope": leaf(1, 1, 5, 2)},
        packed | {"query_rope": leaf(4, 2, 2), "key_rope": leaf(6, 2, 2)},
        with_sink,
    ]


attention_v2.amend(has_dropout, kernel=_refuse_dropout)
attention_v2.spec(
    _cases(FORWARD_CASES, is_forward=True),
    linear="value -> y",
    kernel=_with_global_count,
    samples=_samples,
    **SHARED_OPTIONS,
)

# The derivative comes before the backward op's spec, which gets its samples from it.
attention_v2.differentiate(
    attention_grad_v2,
    of="query key value pse query_rope key_rope sink",
    **FORWARD_NAMES,
)

attention_grad_v2.amend(pse_needs_grad, kernel=_with_pse_gradient)
attention_grad_v2.spec(
    _cases(BACKWARD_CASES, is_forward=False),
    linear="dy",
    kernel=_gradients,
    **SHARED_OPTIONS,
)

attention_v2.reference(formula.forward)
attention_v2.fake(formula.forward_fake)
attention_grad_v2.reference(formula.backward)
attention_grad_v2.fake(formula.backward_fake)
