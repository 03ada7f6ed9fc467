"""Fused attention, y = softmax(mask(scale * (q k^T + pse))) v, with grouped-query heads.

- The batch `b` splits freely.
- So do the key heads `n`, each with its group `g` of query heads. A single key head is shared
  instead, and `g` splits. `head_num` is made local.
- The queries `s` split through a body, which needs all the keys `t` that they look at. Packed
  documents that end where the shards do need only their own: there `s+t` split together.
- The heads' widths stay whole: each score adds up `d`, and its gradient adds up `e`.

The dims between `<` and `>` lie in the order that `input_layout` names. Dropout, compressed ALiBi
and the prefix and split-query modes are not covered.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from npu_sharding import Body, Form, Part
from npu_sharding.library import declare

from .._common import Call, TensorLike, leaf
from . import formula, shards
from .call import has_compressed_alibi, uncovered_feature
from .dropout import has_dropout
from .formula import Grads, Outputs
from .pieces import has_its_keys
from .validity import require_valid_call

attention = declare(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout,"
    " Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1.,"
    " float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,"
    " int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None,"
    " int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    ' bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None,'
    " int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    "y softmax_max softmax_sum softmax_in used_seed used_offset numels",
)
attention_grad = declare(
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,"
    " str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,"
    " Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None,"
    " Tensor? attention_in=None, float scale_value=1., float keep_prob=1.,"
    " int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int seed=0,"
    " int offset=0, int numels=0, int[]? prefix=None, int[]? actual_seq_qlen=None,"
    " int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    ' bool sync=False, str softmax_layout="", Tensor? sink=None)'
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "dq dk dv dpse dsink",
)

# The specs

DENSE_LAYOUTS = {
    "input_layout": {"BSND": "B S N D", "BNSD": "B N S D", "BSH": "B S (N D)", "SBH": "S B (N D)"}
}
PACKED_LAYOUT = {"input_layout": {"TND": "T N D"}}
#: The modes whose mask has a value for each query and key, and is no template.
MODES_WITH_OWN_MASK = 0, 1, 5


def has_compressed_alibi_and_own_mask(
    query: TensorLike, pse: TensorLike | None, input_layout: str, sparse_mode: int
) -> bool:
    """`pse` is compressed ALiBi, and the mask is no template."""
    return sparse_mode in MODES_WITH_OWN_MASK and has_compressed_alibi(query, pse, input_layout)


def has_token_major_statistics(softmax_layout: str = "") -> bool:
    """`softmax_layout` is 'TND'."""
    return softmax_layout == "TND"


def pse_needs_grad(pse: TensorLike | None) -> bool:
    """`pse` requires a gradient."""
    return pse is not None and pse.requires_grad


def _head_dim_of_mask() -> tuple[int, ...]:
    """A mask's size of 1 on the heads' dim is a broadcast, also with one head on each rank."""
    return (-3,)


@shards.changes_no_tensor
def _with_global_count(*args: object, whole: Call, **kwargs: object) -> Outputs:
    """Return the whole call's number of scores as `numels`, and not this rank's."""
    return shards.with_global_count(attention.op(*args, **kwargs), whole)


def _attend_by_pieces(part: Part, whole: Call, **local: object) -> tuple[Tensor | int, ...]:
    """Call the op on each range of this rank's queries, with the keys that the range sees."""
    return shards.forward(attention, part, whole, local)


def _differentiate_by_pieces(part: Part, whole: Call, **local: object) -> Grads:
    """Call the op on each range of this rank's queries, and add up the keys' gradients."""
    return shards.backward(attention_grad, part, whole, local)


def _refuse_dropout() -> NoReturn:
    """Raise, since the ranks' replicas of the output could differ."""
    shards.refuse_dropout(attention)


def _with_pse_gradient(**local: object) -> Grads:
    """Compute the gradient of `pse` by the formula, since the chips never write it."""
    return shards.with_pse_gradient(attention_grad, local)


def for_version(case: Form, run: Callable[..., object], changes: Mapping[str, str]) -> Form:
    """Return a case for another version of the op, with its body and these texts replaced."""
    pattern = case.pattern
    for old, new in changes.items():
        pattern = pattern.replace(old, new)
    return replace(case, pattern=pattern, body=case.body and replace(case.body, run=run))


def samples(ends: Callable[[list[int]], object]) -> list[Call]:
    """`ends` turns a list of the documents' ends into what the op takes."""

    def sample(
        layout: str, heads: int, query: tuple[int, ...], key: tuple[int, ...], **options: object
    ) -> Call:
        tensors = {"query": leaf(*query), "key": leaf(*key), "value": leaf(*key)}
        return {**tensors, "head_num": heads, "input_layout": layout, "scale": 0.5, **options}

    # Each query sees a key: for a fully masked row, a chip and the reference differ.
    random_mask = (torch.rand(2, 1, 3, 3) < 0.3) & ~torch.eye(3, dtype=torch.bool)
    causal_mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    window = {"pre_tockens": 1, "next_tockens": 0, "atten_mask": causal_mask, "sparse_mode": 4}
    documents = {"actual_seq_qlen": ends([2, 4]), "actual_seq_kvlen": ends([3, 6])}
    return [
        sample("BSH", 4, (2, 3, 16), (2, 3, 8), atten_mask=random_mask, sparse_mode=1),
        sample("BNSD", 3, (1, 3, 4, 4), (1, 1, 5, 4), **window),
        sample("TND", 2, (4, 2, 4), (6, 2, 4), **documents),
        sample("BSND", 2, (1, 2, 2, 4), (1, 2, 2, 4), sink=torch.randn(2, requires_grad=True)),
    ]


#: The options of all versions' specs, forward and backward.
SHARED_OPTIONS: dict[str, Any] = {
    "sizes": {"head_num": "(n g)"},
    "sequence": "s t",
    "plain": {"atten_mask": _head_dim_of_mask},
    "requires": require_valid_call,
    "unless": uncovered_feature,
}
#: What the forward ops call these arguments of the backward ops.
FORWARD_NAMES = {
    "attention_in": "y",
    "scale_value": "scale",
    "seed": "used_seed",
    "offset": "used_offset",
}

FORWARD_CASES = [
    # Compressed ALiBi. `unless=` keeps it whole, so this only tells where the sequence is.
    Form(
        """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
        pse?: #b (n g) ? t, atten_mask?: #b #(n g) s t, padding_mask?: -, dropout_mask?: -
        -> y: <b s (n g) e>, softmax_max: b (n g) s 8, softmax_sum: b (n g) s 8,
        softmax_in: -""",
        when=has_compressed_alibi_and_own_mask,
        layouts=DENSE_LAYOUTS,
        split="b n g",
        body=Body(_attend_by_pieces, split="s", strided=True),
    ),
    # The same with a template as the mask.
    Form(
        """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
        pse?: #b (n g) ? t, atten_mask?: -, padding_mask?: -, dropout_mask?: -
        -> y: <b s (n g) e>, softmax_max: b (n g) s 8, softmax_sum: b (n g) s 8,
        softmax_in: -""",
        when=has_compressed_alibi,
        layouts=DENSE_LAYOUTS,
        split="b n g",
        body=Body(_attend_by_pieces, split="s", strided=True),
    ),
    # A mask with one value for each query and key, which is sharded with them.
    Form(
        """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
        pse?: #b #(n g) #s #t, atten_mask?: #b #(n g) s t, padding_mask?: -, dropout_mask?: -
        -> y: <b s (n g) e>, softmax_max: b (n g) s 8, softmax_sum: b (n g) s 8,
        softmax_in: -""",
        when={"sparse_mode": MODES_WITH_OWN_MASK},
        layouts=DENSE_LAYOUTS,
        split="b n g",
        body=Body(_attend_by_pieces, split="s", strided=True),
    ),
    # The causal modes, whose mask is one fixed template.
    Form(
        """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
        pse?: #b #(n g) #s #t, atten_mask?: -, padding_mask?: -, dropout_mask?: -
        -> y: <b s (n g) e>, softmax_max: b (n g) s 8, softmax_sum: b (n g) s 8,
        softmax_in: -""",
        layouts=DENSE_LAYOUTS,
        split="b n g",
        body=Body(_attend_by_pieces, split="s", strided=True),
    ),
    # Packed documents, with statistics that lie token by token.
    Form(
        """query: <s (n g) d>, key: <t n d>, value: <t n e>, sink?: (n g),
        pse?: -, atten_mask?: -, padding_mask?: -, dropout_mask?: -
        -> y: <s (n g) e>, softmax_max: s (n g) 8, softmax_sum: s (n g) 8, softmax_in: -""",
        when=has_token_major_statistics,
        layouts=PACKED_LAYOUT,
        split="n g",
        body=Body(_attend_by_pieces, split="s s+t", strided=True, where=has_its_keys),
    ),
    # Packed documents, with statistics that lie head by head within each document.
    Form(
        """query: <s (n g) d>, key: <t n d>, value: <t n e>, sink?: (n g),
        pse?: -, atten_mask?: -, padding_mask?: -, dropout_mask?: -
        -> y: <s (n g) e>, softmax_max: s ? 8 | same n g, softmax_sum: s ? 8 | same n g,
        softmax_in: -""",
        layouts=PACKED_LAYOUT,
        split="",
        body=Body(
            _attend_by_pieces, split="n g s s+t", strided=True, empty=True, where=has_its_keys
        ),
    ),
]

attention.amend(has_dropout, kernel=_refuse_dropout)
attention.spec(
    FORWARD_CASES,
    linear="value -> y",
    kernel=_with_global_count,
    samples=lambda: samples(ends=list),
    **SHARED_OPTIONS,
)

# The derivative comes before the backward op's spec, which gets its samples from it.
attention.differentiate(
    attention_grad,
    of="query key value pse sink",
    **FORWARD_NAMES,
)

BACKWARD_CASES = [
    # Compressed ALiBi. `unless=` keeps it whole, so this only tells where the sequence is.
    Form(
        """query: <b s (n g) d>, key: <b t n d>, value: <b t n e>, sink?: (n g),
        pse?: #b (n g) ? t, atten_mask?: #b #(n g) s t, padding_mask?: -,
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
        dy: <s (n g) e>, attention_in?: <s (n g) e>,
        softmax_max?: s ? 8, softmax_sum?: s ? 8, softmax_in?: -
        -> grad(query), grad(key), grad(value), dpse?: *? | same n g s, grad(sink)""",
        layouts=PACKED_LAYOUT,
        split="",
        body=Body(
            _differentiate_by_pieces,
            split="n g s s+t",
            strided=True,
            empty=True,
            where=has_its_keys,
        ),
    ),
]

attention_grad.amend(pse_needs_grad, kernel=_with_pse_gradient)
attention_grad.spec(
    BACKWARD_CASES,
    linear="dy",
    **SHARED_OPTIONS,
)

attention.reference(formula.forward)
attention.fake(formula.forward_fake)
attention_grad.reference(formula.backward)
attention_grad.fake(formula.backward_fake)
