"""The v3 ops of fused attention. They shard as the ops in `spec.py` do, which says why.

They take the documents' ends, and dropout's seed and offset, as CPU tensors in place of numbers.
Every rank gets those whole, and `reads=` lets the spec look at the ends.
"""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor

from npu_sharding import Body, Form, Part
from npu_sharding.library import declare

from .._common import Call
from . import formula, shards
from .call import has_compressed_alibi, require_valid_call, uncovered_feature
from .dropout import has_dropout
from .formula import Grads
from .pieces import has_its_keys
from .spec import (
    DENSE_LAYOUTS,
    MODES_WITH_OWN_MASK,
    PACKED_LAYOUT,
    has_compressed_alibi_and_own_mask,
    has_token_major_statistics,
    head_dim_of_mask,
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

# The specs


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


attention_v3.amend(has_dropout, kernel=_refuse_dropout)
attention_v3.spec(
    [
        # Compressed ALiBi. `unless=` keeps it whole, so this only tells where the sequence is.
        Form(
            """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
            pse?: #b (n g) ? t, atten_mask?: #b #(n g) s t, padding_mask?: -,
            actual_seq_qlen?: -, actual_seq_kvlen?: -
            -> y: <b s (n g) e>, softmax_max: b (n g) s 8, softmax_sum: b (n g) s 8,
            softmax_in: -, used_seed: -, used_offset: -""",
            when=has_compressed_alibi_and_own_mask,
            layouts=DENSE_LAYOUTS,
            split="b n g",
            body=Body(_attend_by_pieces, split="s", strided=True),
        ),
        # The same with a template as the mask.
        Form(
            """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
            pse?: #b (n g) ? t, atten_mask?: -, padding_mask?: -,
            actual_seq_qlen?: -, actual_seq_kvlen?: -
            -> y: <b s (n g) e>, softmax_max: b (n g) s 8, softmax_sum: b (n g) s 8,
            softmax_in: -, used_seed: -, used_offset: -""",
            when=has_compressed_alibi,
            layouts=DENSE_LAYOUTS,
            split="b n g",
            body=Body(_attend_by_pieces, split="s", strided=True),
        ),
        # A mask with one value for each query and key, which is sharded with them.
        Form(
            """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
            pse?: #b #(n g) #s #t, atten_mask?: #b #(n g) s t, padding_mask?: -,
            actual_seq_qlen?: -, actual_seq_kvlen?: -
            -> y: <b s (n g) e>, softmax_max: b (n g) s 8, softmax_sum: b (n g) s 8,
            softmax_in: -, used_seed: -, used_offset: -""",
            when={"sparse_mode": MODES_WITH_OWN_MASK},
            layouts=DENSE_LAYOUTS,
            split="b n g",
            body=Body(_attend_by_pieces, split="s", strided=True),
        ),
        # The causal modes, whose mask is one fixed template.
        Form(
            """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
            pse?: #b #(n g) #s #t, atten_mask?: -, padding_mask?: -,
            actual_seq_qlen?: -, actual_seq_kvlen?: -
            -> y: <b s (n g) e>, softmax_max: b (n g) s 8, softmax_sum: b (n g) s 8,
            softmax_in: -, used_seed: -, used_offset: -""",
            layouts=DENSE_LAYOUTS,
            split="b n g",
            body=Body(_attend_by_pieces, split="s", strided=True),
        ),
        # Packed documents, with statistics that lie token by token.
        Form(
            """query: <s (n g) d>, key: <t n d>, value: <t n e>, sink?: (n g),
            pse?: -, atten_mask?: -, padding_mask?: -,
            actual_seq_qlen?: -, actual_seq_kvlen?: -
            -> y: <s (n g) e>, softmax_max: s (n g) 8, softmax_sum: s (n g) 8,
            softmax_in: -, used_seed: -, used_offset: -""",
            when=has_token_major_statistics,
            layouts=PACKED_LAYOUT,
            split="n g",
            body=Body(_attend_by_pieces, split="s s+t", strided=True, where=has_its_keys),
        ),
        # Packed documents, with statistics that lie head by head within each document.
        Form(
            """query: <s (n g) d>, key: <t n d>, value: <t n e>, sink?: (n g),
            pse?: -, atten_mask?: -, padding_mask?: -,
            actual_seq_qlen?: -, actual_seq_kvlen?: -
            -> y: <s (n g) e>, softmax_max: s ? 8 | same n g, softmax_sum: s ? 8 | same n g,
            softmax_in: -, used_seed: -, used_offset: -""",
            layouts=PACKED_LAYOUT,
            split="",
            body=Body(_attend_by_pieces, split="n g s s+t", strided=True, where=has_its_keys),
        ),
    ],
    linear="value -> y",
    sizes={"head_num": "(n g)"},
    sequence="s t",
    plain={
        "atten_mask": head_dim_of_mask,
        "actual_seq_qlen": _no_dims,
        "actual_seq_kvlen": _no_dims,
    },
    reads="actual_seq_qlen actual_seq_kvlen",
    requires=require_valid_call,
    unless=uncovered_feature,
    samples=lambda: samples(ends=torch.tensor),
)

# The derivative comes before the backward op's spec, which gets its samples from it.
attention_v3.differentiate(
    attention_grad_v3,
    of="query key value pse sink",
    attention_in="y",
    scale_value="scale",
    seed="used_seed",
    offset="used_offset",
)

attention_grad_v3.amend(pse_needs_grad, kernel=_with_pse_gradient)
attention_grad_v3.spec(
    [
        # Compressed ALiBi. `unless=` keeps it whole, so this only tells where the sequence is.
        Form(
            """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
            pse?: #b (n g) ? t, atten_mask?: #b #(n g) s t, padding_mask?: -,
            actual_seq_qlen?: -, actual_seq_kvlen?: -, seed?: -, offset?: -,
            dy: <b s (n g) e>, attention_in?: <b s (n g) e>,
            softmax_max?: b (n g) s 8, softmax_sum?: b (n g) s 8, softmax_in?: -
            -> grad(query), grad(key), grad(value), grad(pse), grad(sink)""",
            when=has_compressed_alibi_and_own_mask,
            layouts=DENSE_LAYOUTS,
            split="b n g",
            body=Body(_differentiate_by_pieces, split="s", strided=True),
        ),
        # The same with a template as the mask.
        Form(
            """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
            pse?: #b (n g) ? t, atten_mask?: -, padding_mask?: -,
            actual_seq_qlen?: -, actual_seq_kvlen?: -, seed?: -, offset?: -,
            dy: <b s (n g) e>, attention_in?: <b s (n g) e>,
            softmax_max?: b (n g) s 8, softmax_sum?: b (n g) s 8, softmax_in?: -
            -> grad(query), grad(key), grad(value), grad(pse), grad(sink)""",
            when=has_compressed_alibi,
            layouts=DENSE_LAYOUTS,
            split="b n g",
            body=Body(_differentiate_by_pieces, split="s", strided=True),
        ),
        # A mask with one value for each query and key, which is sharded with them.
        Form(
            """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
            pse?: #b #(n g) #s #t, atten_mask?: #b #(n g) s t, padding_mask?: -,
            actual_seq_qlen?: -, actual_seq_kvlen?: -, seed?: -, offset?: -,
            dy: <b s (n g) e>, attention_in?: <b s (n g) e>,
            softmax_max?: b (n g) s 8, softmax_sum?: b (n g) s 8, softmax_in?: -
            -> grad(query), grad(key), grad(value), grad(pse), grad(sink)""",
            when={"sparse_mode": MODES_WITH_OWN_MASK},
            layouts=DENSE_LAYOUTS,
            split="b n g",
            body=Body(_differentiate_by_pieces, split="s", strided=True),
        ),
        # The causal modes, whose mask is one fixed template.
        Form(
            """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
            pse?: #b #(n g) #s #t, atten_mask?: -, padding_mask?: -,
            actual_seq_qlen?: -, actual_seq_kvlen?: -, seed?: -, offset?: -,
            dy: <b s (n g) e>, attention_in?: <b s (n g) e>,
            softmax_max?: b (n g) s 8, softmax_sum?: b (n g) s 8, softmax_in?: -
            -> grad(query), grad(key), grad(value), grad(pse), grad(sink)""",
            layouts=DENSE_LAYOUTS,
            split="b n g",
            body=Body(_differentiate_by_pieces, split="s", strided=True),
        ),
        # Packed documents, with statistics that lie token by token.
        Form(
            """query: <s (n g) d>, key: <t n d>, value: <t n e>, sink?: (n g),
            pse?: -, atten_mask?: -, padding_mask?: -,
            actual_seq_qlen?: -, actual_seq_kvlen?: -, seed?: -, offset?: -,
            dy: <s (n g) e>, attention_in?: <s (n g) e>,
            softmax_max?: s (n g) 8, softmax_sum?: s (n g) 8, softmax_in?: -
            -> grad(query), grad(key), grad(value), dpse?: *? | same n g s, grad(sink)""",
            when=has_token_major_statistics,
            layouts=PACKED_LAYOUT,
            split="n g",
            body=Body(_differentiate_by_pieces, split="s s+t", strided=True, where=has_its_keys),
        ),
        # Packed documents, with statistics that lie head by head within each document.
        Form(
            """query: <s (n g) d>, key: <t n d>, value: <t n e>, sink?: (n g),
            pse?: -, atten_mask?: -, padding_mask?: -,
            actual_seq_qlen?: -, actual_seq_kvlen?: -, seed?: -, offset?: -,
            dy: <s (n g) e>, attention_in?: <s (n g) e>,
            softmax_max?: s ? 8, softmax_sum?: s ? 8, softmax_in?: -
            -> grad(query), grad(key), grad(value), dpse?: *? | same n g s, grad(sink)""",
            layouts=PACKED_LAYOUT,
            split="",
            body=Body(
                _differentiate_by_pieces, split="n g s s+t", strided=True, where=has_its_keys
            ),
        ),
    ],
    linear="dy",
    sizes={"head_num": "(n g)"},
    sequence="s t",
    plain={
        "atten_mask": head_dim_of_mask,
        "actual_seq_qlen": _no_dims,
        "actual_seq_kvlen": _no_dims,
    },
    reads="actual_seq_qlen actual_seq_kvlen",
    requires=require_valid_call,
    unless=uncovered_feature,
)

attention_v3.reference(formula.forward_v3)
attention_v3.fake(formula.forward_v3_fake)
attention_grad_v3.reference(formula.backward)
attention_grad_v3.fake(formula.backward_fake)
