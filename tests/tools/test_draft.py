import json

import pytest
import torch
import torch.nn.functional as F
from support import user_ops as my

import npu_sharding
from benchmarks import small_ops
from benchmarks.drafts import score_built_in, score_small
from npu_sharding import ShardingError, TensorInfo, check, draft
from npu_sharding._adapter import ops, registry
from npu_sharding._tools.cli import main

#: Integers are never drafted as linear.
MISSED = {"block_dequantise": ["linear q"]}
ON_EVERY_TORCH = ("layer_norm", "cross_entropy", "conv", "expert_capacity", "truncate")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ON_EVERY_TORCH else pytest.mark.slow)
        for name in (*small_ops.KERNELS, *small_ops.TRAPS)
    ],
)
def test_draft_with_a_reference_has_the_true_rules_and_no_other(name):
    score = score_small((small_ops.KERNELS | small_ops.TRAPS)[name])
    assert (score.missed, score.extra) == (MISSED.get(name, []), [])


@pytest.mark.parametrize(
    "name",
    [
        "clamped_swiglu",
        "clip_by_global_norm",
        "overflow_flag",
        "masked_alibi",
        "centre_large_batches",
        "roll_by_half",
    ],
)
def test_values_alone_see_through_these_traps(name):
    assert score_small(small_ops.TRAPS[name], with_reference=False)[:2] == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["npu_swiglu", "npu_moe_token_permute_grad", "npu_dtype_cast_"])
def test_rules_of_a_built_in_op_are_recovered(name):
    assert not score_built_in(registry.entries[getattr(torch.ops.npu, name).default]).missed


def only_form(function, *sample, **options):
    (form,) = draft(function, sample, **options).forms
    return form


@pytest.mark.parametrize(
    ("name", "pattern", "sizes"),
    [
        ("rms_norm", "x: *b d, w: d -> y: *b d", {}),
        ("block_fake_quantise", "x: *b (n 8) -> y: *b (n 8)", {}),
        ("group_norm", "x: b (n s) d -> y: b (n s) d", {"groups": "n"}),
        ("cast_to_fp8", "x: *b, scale: -> y0: *b, y1: | max b", {}),
        ("top_k_of_all", "x: *b d -> y: *b ?", {}),
        ("running_sum", "x: b s d -> y: b s d", {}),
    ],
)
def test_pattern_reads_as_one_would_write_it(name, pattern, sizes):
    case = (small_ops.KERNELS | small_ops.TRAPS)[name]
    form = only_form(case.function, *case.sample())
    assert (form.pattern, form.sizes) == (pattern, sizes)


def test_dim_of_one_may_broadcast_and_an_output_may_be_the_same():
    form = only_form(
        lambda x, w: ((x * w).softmax(1), w.sum(0).exp()), torch.randn(4, 3), torch.randn(1, 3)
    )
    assert form.pattern == "x: b d, w: 1 d -> y0: b d, y1: d | same b"
    form = only_form(lambda x, w: (x * w).softmax(1), torch.randn(4, 3), torch.randn(1, 3))
    assert form.pattern == "x: b d, w: #b d -> y: b d"


def test_size_that_sets_a_block_is_kept_as_a_number():
    def norm_heads(x, w):
        return (F.normalize(x.unflatten(1, (-1, len(w))), dim=2) * w).flatten(1)

    assert only_form(norm_heads, torch.randn(5, 12), torch.randn(3)).pattern == (
        "x: b (n 3), w: 3 -> y: b (n 3)"
    )


def test_size_on_which_the_reference_branches_is_kept_as_a_number():
    def softmax(x):
        return x.softmax(1) if x.shape[1] < 5000 else x - x.mean(0)

    assert only_form(softmax, torch.randn(4, 6), reference=softmax).pattern.startswith("x: b 6 ->")


def test_without_a_reference_nothing_that_an_integer_could_index_is_split():
    found = draft(small_ops.embedding, (torch.randn(7, 6), torch.tensor([3, 0, 6, 3])))
    assert found.forms[0].split == "b"
    assert "no dim that ids could index" in str(found)
    assert "rests on values alone" in str(found)


def shifted(x, bias=None, dim=0):
    return x.softmax(dim) if bias is None else (x + bias).softmax(dim)


def test_draft_covers_only_the_scalars_and_optional_tensors_that_it_saw():
    x = torch.randn(4, 6)
    found = draft(shifted, (x,), {"x": x, "bias": torch.randn(6), "dim": 1}, (torch.randn(5, 3),))
    assert [(form.split, form.when) for form in found.forms] == [
        ("d", {"bias": False, "dim": 0}),
        ("b", {"bias": True, "dim": 1}),
    ]
    spec = registry.entries[ops.overload_of(found.register())].spec
    assert spec.form_for({"x": TensorInfo.of(x), "bias": None, "dim": 1}) is None


def test_rule_must_hold_on_every_sample_of_its_case():
    def centre_long_rows(x):
        return x.tanh() if x.shape[1] != 7 else x.softmax(0)

    form = draft(centre_long_rows, torch.randn(4, 6), torch.randn(4, 7)).forms[0]
    assert form.split == ""


@pytest.mark.parametrize(
    "op", [my.scale_rows, small_ops.geglu, shifted], ids=["op", "function", "cases"]
)
def test_printed_code_registers_a_spec_that_passes_check(op):
    samples = [tuple(torch.randn(2, 4, 6))] + [(torch.randn(4, 6),)] * (op is shifted)
    before = set(registry.entries)
    found = draft(op, *samples)
    assert set(registry.entries) == before
    name = getattr(op, "__name__", "op")
    names = {"npu_sharding": npu_sharding, "torch": torch, name: op}
    exec(str(found), names)
    for sample in samples:
        assert check(names[name], *sample).ok


def test_op_that_writes_in_place_is_drafted_and_its_sample_left_alone():
    total = torch.zeros(4, 3)
    found = draft(my.accumulate, (total, torch.randn(3)))
    assert found.forms[0].pattern == "total: *b d, x: d ->"
    assert not total.any()
    assert check(found.register(), total, torch.randn(3)).ok


@pytest.mark.parametrize(
    ("op", "sample", "options", "message"),
    [
        (my.softmax, torch.empty(4, 3, device="meta"), {}, "meta tensor"),
        (shifted, torch.empty(4, 3, device="meta"), {}, "meta tensor"),
        (my.noisy, torch.randn(4), {}, "draws random numbers"),
        (lambda x: x * (torch.rand(()) < 2), torch.randn(4), {}, "draws random numbers"),
        (my.softmax, torch.randn(4, 4), {"reference": lambda x: x.softmax(0)}, "not the reference"),
        (my.scale_rows, (torch.randn(4, 3), torch.randn(5)), {}, "raises on the whole sample"),
        (my.softmax, 3, {}, "is no sample"),
    ],
)
def test_sample_that_cannot_serve_is_refused(op, sample, options, message):
    with pytest.raises(ShardingError, match=message):
        draft(op, sample, **options)


FILE = """
import torch

def norm(x, w, eps=1e-6):
    return torch.nn.functional.rms_norm(x, w.shape, w, eps)

def formula(x, w, eps):
    return x * (x.square().mean(-1, True) + eps).rsqrt() * w

def calls():
    return [(torch.randn(4, 6), torch.randn(6), 1e-5)]
"""


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        ("FILE:norm x=4,6 w=6:fp32 eps=1e-5", 0, 'when={"eps": 1e-05}'),
        ("FILE:norm --samples calls --reference formula", 0, "reference=formula"),
        ("tests::totals x=4,6", 0, '"x: b d -> y: d | sum b"'),
        ("FILE:nrom x=4,6", 2, "Did you mean 'norm'"),
        ("FILE:norm", 2, "needs a call"),
        ("tests::no_such_op x=4", 2, "there is no op"),
    ],
)
def test_command(tmp_path, capsys, words, code, text):
    (path := tmp_path / "drafted.py").write_text(FILE)
    assert main(["--json", "draft", *words.replace("FILE", str(path)).split()]) == code
    assert text in json.loads(capsys.readouterr().out)["error" if code else "code"]
