import enum
import json

import pytest
import torch
import torch.nn.functional as F
from optimizer import adamw, adamw_formula, adamw_sample
from support import user_ops as my

import npu_sharding
from devtools import small_ops
from devtools.draft_scores import score_built_in, score_small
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


def test_optimizer_is_drafted_from_its_reference_for_every_step_of_a_schedule():
    found = draft(adamw, adamw_sample(), reference=adamw_formula)
    (form,) = found.forms
    assert (form.pattern, form.split, form.when) == ("p: *b, g: *b, m: *b, v: *b ->", "b", {})


@pytest.mark.parametrize(
    ("function", "values", "pinned"),
    [
        (lambda x, a, b: x * a + b, (2.0, 0.0), {"b": 0.0}),  # x stays Partial only while b is 0
        (lambda x, a, b: F.dropout(x.tanh(), a) * b[0], (0.0, (0.9, 0.99)), {"a": 0.0}),
        (lambda x, a, b: (x - a * b * x.mean()).tanh(), (0.0, 0.0), {"b": 0.0}),
        (lambda x, a, b: x.cumsum(0) * b if a == 7 else x.tanh() * b, (0, 3), {"a": 0}),
    ],
    ids=["linear", "random", "two numbers turn it on", "a mode and a count"],
)
def test_only_the_numbers_that_matter_stay_in_the_guard(function, values, pinned):
    assert only_form(function, torch.randn(4), *values).when == pinned


def test_samples_that_differ_in_a_free_number_share_a_case():
    x = torch.randn(4)
    assert len(draft(lambda x, lr: x.tanh() * lr, (x, 0.1), (x, 0.2)).forms) == 1


@pytest.mark.parametrize(
    ("takes", "pattern", "split"),
    [
        (lambda b, d: d % 8 == 0, "x: b (d 8) -> y: b (d 8)", "b d"),
        (lambda b, d: d >= 16, "x: b s -> y: b s", "b"),
    ],
    ids=["aligned rows", "long rows"],
)
def test_kernel_that_refuses_more_than_its_formula_keeps_the_splits_that_it_takes(
    takes, pattern, split
):
    def kernel(x):
        if not takes(*x.shape):
            raise ValueError("not this shape")
        return x.tanh()

    form = only_form(kernel, torch.randn(5, 16), reference=lambda x: x.tanh())
    assert (form.pattern, form.split) == (pattern, split)


class Rounding(enum.Enum):
    UP = 1


def activated(x, first=F.silu, second=F.gelu, mode=Rounding.UP, last=lambda x: x):
    return last(second(first(x)))


def test_functions_and_enums_are_printed_by_name():
    found = draft(activated, torch.randn(4))
    names = {"npu_sharding": npu_sharding, "torch": torch, **globals()}
    exec(str(found), names)
    when = registry.entries[ops.overload_of(names["activated"])].spec.form.when
    assert when == {"first": F.silu, "second": F.gelu, "mode": Rounding.UP}
    assert "every 'last'" in str(found)
    assert found.to_dict()["forms"][0]["when"]["first"] == "torch.nn.functional.silu"


@pytest.mark.parametrize("name", ["bare", "decorated"])
@pytest.mark.parametrize("is_bound", [True, False])
def test_method_is_drafted_and_its_code_serves_every_instance(name, is_bound):
    class Layer(torch.nn.Module):
        temperature = 2.0

        def bare(self, x):
            return (x / self.temperature).softmax(1)

        def formula(self, x):
            return (x / self.temperature).exp() / (x / self.temperature).exp().sum(1, True)

        @npu_sharding.sharded("x: b d -> y: b d")
        def decorated(self, x):
            return (x / self.temperature).softmax(1)

    layer, x = Layer(), torch.randn(4, 6)
    method, sample = (getattr(layer, name), x) if is_bound else (getattr(Layer, name), (layer, x))
    found = draft(method, sample, reference=Layer.formula)
    assert (found.forms[0].split, found.forms[0].when) == ("b", {})
    exec(str(found), {"npu_sharding": npu_sharding, "Layer": Layer})
    assert check(getattr(Layer(), name), x).ok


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
import torch, npu_sharding

def norm(x, w, eps=1e-6):
    return torch.nn.functional.rms_norm(x, w.shape, w, eps)

def formula(x, w, eps):
    return x * (x.square().mean(-1, True) + eps).rsqrt() * w

def calls():
    return [(torch.randn(4, 6), torch.randn(6), 1e-5)]

SAMPLES = calls()

class Layer:
    def pooled(self, x, dim):
        return x.softmax(dim)

    @npu_sharding.sharded("x: b d -> y: b d")
    def decorated(self, x):
        return x.softmax(1)

layer = Layer()
"""


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        ("FILE:norm x=4,6 w=6:fp32 eps=1e-5", 0, '"x: *b d, w: d -> y: *b d"'),
        ("FILE:norm x=[4,6] w=6", 0, '"x: *b d, w: d -> y: *b d"'),
        ("FILE:layer.pooled x=(4,6) dim=1", 0, 'when={"dim": 1}'),
        ("FILE:layer.decorated x=4,6", 0, "npu_sharding.spec(\n    Layer.decorated,"),
        ("FILE:norm --samples SAMPLES", 0, '"x: *b d, w: d -> y: *b d"'),
        ("FILE:norm x=4,6 w=6 --reference SAMPLES", 2, "'SAMPLES' is a list. Name a function."),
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
