"""`check` on the plans that only `sequence=` makes, and on a body that it cannot measure."""

import pytest
import torch

from npu_sharding import Body, check, sharded

GROUPED = "q: s (n g), k: t n -> y: s (n g)"


def by_group(q, k):
    return q * k.sum(0).repeat_interleave(q.shape[1] // k.shape[1])


@pytest.mark.parametrize(
    ("function", "is_right"),
    [(by_group, True), (lambda q, k: by_group(q, k) / (q.shape[1] // k.shape[1]), False)],
    ids=["right", "depends on the group's size"],
)
def test_repeated_heads_are_proved(function, is_right):
    # The condition lets only whole groups, or single heads of repeated ones, be split.
    options = {"split": "n g", "where": lambda q, k, whole: k.shape[1] < whole["k"].shape[1]}
    sample = torch.randn(4, 4), torch.randn(4, 2)
    assert check(sharded(GROUPED, **options)(function), *sample).ok
    report = check(sharded(GROUPED, sequence="s t", **options)(function), *sample)
    assert report.ok == is_right
    if not is_right:
        assert "'k' repeated 2 times" in str(report)


def test_head_tail_order_is_proved():
    """This body is right for contiguous and strided shards, whose ranges start in equal steps."""

    def add_positions(part, x):
        ranges = part.ranges("s")
        first_start = ranges[0][0]
        step = part.size("s") // 2
        positions = [
            first_start + i * step + torch.arange(length) for i, (_, length) in enumerate(ranges)
        ]
        return x + torch.cat(positions)

    def function(x):
        return x + torch.arange(len(x))

    options = {"body": Body(add_positions, split="s", strided=True)}
    assert check(sharded("x: s -> y: s", **options)(function), torch.randn(8)).ok
    declared = sharded("x: s -> y: s", sequence="s", **options)(function)
    assert "'split s (body) head-tail'" in str(check(declared, torch.randn(8)).failures)
    assert any("4 divides" in note for note in check(declared, torch.randn(6)).notes)


def test_body_that_cannot_run_on_meta_tensors_is_named_as_the_cause():
    def total(part, x):
        x.data_ptr()  # as a kernel launch does
        return part.all_reduce(x.sum(), "b")

    function = sharded("x: b -> y: | same b", body=Body(total, split="b"))(lambda x: x.sum())
    report = check(function, torch.randn(6))
    assert report.ok
    assert any("does not run on meta tensors" in note for note in report.notes)


@pytest.mark.parametrize("ends", [torch.tensor(4), torch.tensor([[4]])], ids=["0-D", "2-D"])
def test_ends_that_are_not_1d_are_reported_by_name(ends):
    q = torch.randn(4, 2, 4)
    op = torch.ops.npu.npu_fusion_attention_v3
    report = check(op, q, q, q, 2, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends)
    assert "'actual_seq_qlen' is torch.int64" in str(report.failures)
