"""The v3 ops of fused attention. They shard as the ops in `spec.py` do, which says why.

They take the documents' ends, and dropout's seed and offset, as CPU tensors in place of numbers.
Every rank gets those whole, and `reads=` lets the spec look at the ends.
"""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor

from npu_sharding import Part
from npu_sharding.library import declare

from .._common import Call
from . import formula, shards
from .dropout import has_dropout
from .formula import Grads
from .spec import (
    BACKWARD_CASES,
    FORWARD_CASES,
    FORWARD_NAMES,
    SHARED_OPTIONS,
    for_version,
    pse_needs_grad,
    samples,
)

attention_v3 = declare(
    "npu_fusion_attention_v3(Tensor query, Tensor key, Tensor value, int head_num,"
    " str input_layout, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,"
    " float scale=1., float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,"
    " int inner_precise=0, SymInt[]? prefix=None, Tensor? actual_seq_qlen=None,"
    " Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    ' bool sync=False, str softmax_layout="", Tensor? sink=None)'
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    "y softmax_max softmax_sum softmax_in used_seed used_offset",
)
attention_grad_v3 = declare(
    "npu_fusion_attention_grad_v3(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,"
    " str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,"
    " Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None,"
    " Tensor? attention_in=None, float scale_value=1., float keep_prob=1.,"
    " int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0,"
    " Tensor? seed=None, Tensor? offset=None, SymInt[]? prefix=None, Tensor? actual_seq_qlen=None,"
    " Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    ' bool sync=False, str softmax_layout="", Tensor? sink=None)'
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "dq dk dv dpse dsink",
)

# The specs. Their cases are those in `spec.py`, with these texts replaced.

_ENDS = "actual_seq_qlen?: -, actual_seq_kvlen?: -"
_FORWARD_CHANGES = {
    "dropout_mask?: -": _ENDS,
    "softmax_in: -": "softmax_in: -, used_seed: -, used_offset: -",
}
_BACKWARD_CHANGES = {"padding_mask?: -": f"padding_mask?: -, {_ENDS}, seed?: -, offset?: -"}


def _attend_by_pieces(part: Part, whole: Call, **local: object) -> tuple[Tensor | int, ...]:
    """Call the op on each range of this rank's queries, with the keys that the range sees."""
    return shards.forward(attention_v3, part, whole, local)


def _differentiate_by_pieces(part: Part, whole: Call, **local: object) -> Grads:
    """Call the op on each range of this rank's queries, and add up the keys' gradients."""
    return shards.backward(attention_grad_v3, part, whole, local)


def _refuse_dropout() -> NoReturn:
    """Raise, since the ranks' replicas of the output could differ."""
    shards.refuse_dropout(attention_v3)


def _with_pse_gradient(**local: object) -> Grads:
    """Compute the gradient of `pse` by the formula, since the chips never write it."""
    return shards.with_pse_gradient(attention_grad_v3, local)


def _no_dims() -> tuple[int, ...]:
    """The ends have no dim of size 1 that stands for a broadcast."""
    return ()


_OPTIONS = SHARED_OPTIONS | {
    "plain": SHARED_OPTIONS["plain"] | {"actual_seq_qlen": _no_dims, "actual_seq_kvlen": _no_dims},
    "reads": "actual_seq_qlen actual_seq_kvlen",
}

attention_v3.amend(has_dropout, kernel=_refuse_dropout)
attention_v3.spec(
    [for_version(case, _attend_by_pieces, _FORWARD_CHANGES) for case in FORWARD_CASES],
    linear="value -> y",
    samples=lambda: samples(ends=torch.tensor),
    **_OPTIONS,
)

# The derivative comes before the backward op's spec, which gets its samples from it.
attention_v3.differentiate(
    attention_grad_v3,
    of="query key value pse sink",
    **FORWARD_NAMES,
)

attention_grad_v3.amend(pse_needs_grad, kernel=_with_pse_gradient)
attention_grad_v3.spec(
    [for_version(case, _differentiate_by_pieces, _BACKWARD_CHANGES) for case in BACKWARD_CASES],
    linear="dy",
    **_OPTIONS,
)

attention_v3.reference(formula.forward_v3)
attention_v3.fake(formula.forward_v3_fake)
attention_grad_v3.reference(formula.backward)
attention_grad_v3.fake(formula.backward_fake)
