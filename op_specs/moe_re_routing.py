"""Regroup the rows that an all-to-all has brought: by expert, and then by the rank that sent them.

They arrive by sender and then by expert, and `expert_token_num_per_rank[sender, expert]` counts
them. The columns `h` split. The rows stay whole, since the counts describe all of them.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from npu_sharding import Form
from npu_sharding.library import declare

from ._chips import A2_AND_A3, ONLY_950, Limit, limits, refused_on, strict_kernel, unwritten
from ._common import Samples, TensorLike, invert_permutation, is_float, randn_bf16

Results = tuple[Tensor, Tensor, Tensor, Tensor]
#: torch_npu's codes for hifloat8 and its two kinds of fp4. Such rows come back as uint8.
_TOKEN_DTYPE_CODES = (290, 296, 297)


def _rows_dtype(tokens: TensorLike, tokens_dtype: int | None = None) -> torch.dtype:
    return tokens.dtype if tokens_dtype is None else torch.uint8


def _scales_dtype(per_token_scales: TensorLike | None) -> torch.dtype:
    return torch.float32 if per_token_scales is None else per_token_scales.dtype


re_routing = declare(
    "npu_moe_re_routing(Tensor tokens, Tensor expert_token_num_per_rank, *,"
    " Tensor? per_token_scales=None, int expert_token_num_type=1, int idx_type=0,"
    " int? tokens_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)",
    "rows scales indices counts",
    rows=_rows_dtype,
    scales=_scales_dtype,
    indices=torch.int32,
    counts="expert_token_num_per_rank",
)

# The spec


def _require_valid_call(
    tokens: TensorLike,
    expert_token_num_per_rank: TensorLike,
    expert_token_num_type: int,
    idx_type: int,
    tokens_dtype: int | None = None,
) -> None:
    """The counts are int32 or int64, and each of the three options has a value that exists."""
    if expert_token_num_per_rank.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"'expert_token_num_per_rank' is {expert_token_num_per_rank.dtype}. "
            "Cast it to int32 or int64."
        )
    if expert_token_num_type not in (0, 1):
        raise ValueError(
            f"'expert_token_num_type' is {expert_token_num_type}. Pass 1 for each expert's number "
            "of rows, or 0 for their cumulative ends."
        )
    if idx_type not in (0, 1):
        raise ValueError(
            f"'idx_type' is {idx_type}. Pass 0 for each new row's old index, or 1 for each old "
            "row's new index."
        )
    if tokens_dtype is not None and (
        tokens_dtype not in _TOKEN_DTYPE_CODES or tokens.dtype.itemsize != 1
    ):
        raise ValueError(
            f"'tokens_dtype' is {tokens_dtype}, and 'tokens' is {tokens.dtype}. Pass None, or "
            "torch_npu's hifloat8 or one of its fp4 types for tokens that are stored as bytes."
        )


def _has_float_tokens(tokens: TensorLike) -> bool:
    """The tokens are floats of 16 bits or more."""
    return is_float(tokens.dtype)


def _samples() -> Samples:
    """Both have scales, since without them a chip leaves that result unwritten."""
    counts = torch.tensor([[2, 1], [1, 3]])
    return [
        {"tokens": tokens, "expert_token_num_per_rank": counts, "per_token_scales": torch.rand(7)}
        for tokens in (randn_bf16(7, 6), torch.randint(-128, 128, (7, 6), dtype=torch.int8))
    ]


_PATTERN = """
    tokens: t h, expert_token_num_per_rank: w e, per_token_scales?: t *s
    -> rows: t h, scales: t *s | same h, indices: t | same h, counts: e | same h
"""
re_routing.spec(
    [Form(_PATTERN, when=_has_float_tokens, linear="tokens -> rows"), Form(_PATTERN)],
    split="h",
    plain="expert_token_num_per_rank",
    requires=_require_valid_call,
    samples=_samples,
)

# The formula


def order_by_expert(counts: Tensor, rows: int) -> Tensor:
    """Return each new row's old index. `counts` is [senders, experts], and adds up to `rows`."""
    senders, experts = counts.shape
    expert_of_group = torch.arange(experts, device=counts.device).repeat(senders)
    expert_of_row = expert_of_group.repeat_interleave(counts.flatten(), output_size=rows)
    return expert_of_row.argsort(stable=True)


def _select_rows(tensor: Tensor, order: Tensor) -> Tensor:
    """torch indexes only some of the one-byte floats, so those go as bytes."""
    if tensor.itemsize == 1:
        return tensor.view(torch.uint8)[order].view(tensor.dtype)
    return tensor[order]


@re_routing.fake
def _fake(
    tokens: Tensor,
    expert_token_num_per_rank: Tensor,
    per_token_scales: Tensor | None,
    tokens_dtype: int | None = None,
) -> Results:
    scales_shape = tokens.shape[:1] if per_token_scales is None else per_token_scales.shape
    return (
        tokens.new_empty(tokens.shape, dtype=_rows_dtype(tokens, tokens_dtype)),
        tokens.new_empty(scales_shape, dtype=_scales_dtype(per_token_scales)),
        tokens.new_empty(tokens.shape[:1], dtype=torch.int32),
        expert_token_num_per_rank.new_empty(expert_token_num_per_rank.shape[1:]),
    )


@re_routing.formula
def _regroup(
    tokens: Tensor,
    expert_token_num_per_rank: Tensor,
    per_token_scales: Tensor | None,
    expert_token_num_type: int,
    idx_type: int,
    tokens_dtype: int | None = None,
) -> Results:
    counts = expert_token_num_per_rank
    if (counts < 0).any() or counts.sum() != len(tokens):
        raise ValueError(
            f"'expert_token_num_per_rank' adds up to {int(counts.sum())}, and 'tokens' has "
            f"{len(tokens)} rows. Pass counts of 0 or more that add up to the rows."
        )
    order = order_by_expert(counts, len(tokens))
    rows = _select_rows(tokens, order).view(_rows_dtype(tokens, tokens_dtype))
    if per_token_scales is None:
        scales = torch.zeros_like(order, dtype=torch.float32)
    else:
        scales = _select_rows(per_token_scales, order)
    indices = order if idx_type == 0 else invert_permutation(order)
    by_expert = counts.sum(0)
    return rows, scales, indices, by_expert if expert_token_num_type == 1 else by_expert.cumsum(0)


re_routing.no_derivative()

# The chips

_TOKEN_DTYPES = (torch.float16, torch.bfloat16, torch.int8)


def _has_tokens_for_950(tokens: TensorLike, tokens_dtype: int | None = None) -> bool:
    fp8 = (torch.float8_e4m3fn, torch.float8_e5m2)
    return tokens.dtype in _TOKEN_DTYPES + fp8 or tokens_dtype is not None


def _has_positive_counts(expert_token_num_per_rank: TensorLike) -> bool:
    counts = expert_token_num_per_rank
    return not isinstance(counts, Tensor) or bool((counts > 0).all())


limits(
    re_routing,
    Limit(
        "tokens in fp16, bf16 or int8",
        lambda tokens, tokens_dtype=None: tokens.dtype in _TOKEN_DTYPES and tokens_dtype is None,
        A2_AND_A3,
    ),
    Limit("tokens in fp16, bf16, int8, fp8, hifloat8 or fp4", _has_tokens_for_950, ONLY_950),
    Limit("expert_token_num_type=1", lambda expert_token_num_type: expert_token_num_type == 1),
    *refused_on(A2_AND_A3, Limit("idx_type=0", lambda idx_type: idx_type == 0)),
    Limit(
        "rows of at most 16384 elements",
        lambda tokens: all(size <= 16384 for size in tokens.shape[1:]),
        A2_AND_A3,
    ),
    Limit(
        "rows of fewer than 16384 elements",
        lambda tokens: all(size < 16384 for size in tokens.shape[1:]),
        manual_only=True,
    ),
    *refused_on(ONLY_950, Limit("no empty rows", lambda tokens: 0 not in tokens.shape[1:])),
    Limit(
        "at least one sender and one expert",
        lambda expert_token_num_per_rank: 0 not in expert_token_num_per_rank.shape,
        ONLY_950,
    ),
    Limit("a count above 0 for every sender and expert", _has_positive_counts, manual_only=True),
)
limits(
    re_routing,
    Limit(
        "fp32 scales", lambda per_token_scales: per_token_scales.dtype == torch.float32, A2_AND_A3
    ),
    Limit(
        "one scale for each row",
        lambda per_token_scales: per_token_scales.ndim == 1,
        A2_AND_A3,
        manual_only=True,
    ),
    Limit(
        "scales in fp32, or in e8m0, which uint8 stands for too",
        lambda per_token_scales: (
            per_token_scales.dtype in (torch.float32, torch.float8_e8m0fnu, torch.uint8)
        ),
        ONLY_950,
    ),
    Limit("scales of 1 or 2 dims", lambda per_token_scales: per_token_scales.ndim <= 2, ONLY_950),
    when=lambda per_token_scales: per_token_scales is not None,
)


@strict_kernel(re_routing)
def _leave_absent_scales_unwritten(
    reference: Callable[[], Results], per_token_scales: Tensor | None
) -> Results:
    rows, scales, indices, counts = reference()
    if per_token_scales is None:
        scales = unwritten(scales)
    return rows, scales, indices, counts
