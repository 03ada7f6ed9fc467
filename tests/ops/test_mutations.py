"""`check` passes each built-in spec, and catches every single wrong edit of it."""

from dataclasses import replace

import pytest
import torch
from support.calls import ENTRIES_WITH_RULES, chip_for
from support.device_kernels import chip_kernels
from support.marks import only_with_full

from npu_sharding import ShardingError, SpecError
from npu_sharding._notation.pattern import Pattern
from npu_sharding._tools.prove.sample_call import OpUnderTest, Sample
from npu_sharding._tools.prove.samples import check_samples, samples_of
from npu_sharding._tools.prove.simulate import run_whole
from npu_sharding._tools.prove.trials import Trial
from npu_sharding.op_specs._common import is_float

#: Edits that leave the spec right. So does a `linear=` that `is_additive` confirms.
HARMLESS = {
    # Given the statistics, each column of the values adds a term to the other gradients.
    "npu_fusion_attention_grad": {"split e"},
    "npu_fusion_attention_grad_v2": {"split e"},
    "npu_fusion_attention_grad_v3": {"split e"},
    # Each slot adds a term to the gradients, but the forward op never shards its slots.
    "npu_lightning_indexer_grad": {"split k"},
    # It would give a strided shard, which the planner never makes up.
    "npu_confusion_transpose": {"split d2"},
    "npu_confusion_transpose_backward": {"split d2"},
}


#: These are slow to check, and share their code with an op that is checked here.
#: `.ci/run` checks them on the stand-in device.
TWINS = (
    "attention_v2",
    "attention_grad_v2",
    "attention_v3",
    "attention_grad_v3",
    "all_gather_quant_mm",
    "quant_mm_reduce_scatter",
)


def marked_by_cost(entry):
    name = entry.spec.signature.name
    if name.endswith(TWINS):
        return only_with_full(entry)
    is_slow = name.endswith(("attention", "attention_grad", "indexer_grad"))
    return pytest.param(entry, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize(
    "entry", list(map(marked_by_cost, ENTRIES_WITH_RULES)), ids=lambda e: e.spec.signature.name
)
def test_spec_holds(entry):
    """Each sample runs on kernels as strict as those of a chip that takes it."""
    for chip in {chip_for(entry, sample) for sample in samples_of(entry)}:

        def skip(op, sample, chip=chip):
            return None if chip_for(entry, sample) == chip else "it is for another chip"

        with chip_kernels(chip):
            report = check_samples(entry, skip=skip)
        assert report.ok, report


def edits(trial):
    form, binding = trial.form, trial.binding
    checked = binding.expanded.checked
    pattern, linear = (
        checked.pattern,
        [form.linear] if isinstance(form.linear, str) else list(form.linear),
    )

    def has_values(i):
        results = trial.sample.expected.items()
        found = [v for key, v in results if key[0] == checked.outputs[i][0] and v is not None]
        return any(value.numel() for value in found)

    def with_outputs(outputs):
        return str(Pattern(pattern.inputs, tuple(outputs)))

    def plainly_split(name):
        return " ".join([*(n for n in checked.split if n not in checked.body_split), name])

    for name in dict.fromkeys(
        n for slot in binding.expanded.inputs for n in slot.operand.dim_names
    ):
        if name not in checked.split:
            for word in ("sums", "sames"):
                outputs = [
                    o
                    if o.role != "tensor" or name in o.dim_names
                    else replace(o, **{word: (*getattr(o, word), name)})
                    for o in pattern.outputs
                ]
                yield (
                    f"split {name}",
                    replace(form, pattern=with_outputs(outputs), split=plainly_split(name)),
                )
    if form.body:
        yield "no body", replace(form, body=None, split=" ".join(checked.split))
    for i, output in enumerate(pattern.outputs):
        for name in (*output.sums, *output.sames):
            sums, sames = (tuple(set(names) ^ {name}) for names in (output.sums, output.sames))
            outputs = [
                *pattern.outputs[:i],
                replace(output, sums=sums, sames=sames),
                *pattern.outputs[i + 1 :],
            ]
            if has_values(i):  # an empty tensor is its own sum
                yield f"swap {name} of {output.name}", replace(form, pattern=with_outputs(outputs))
    for slot in binding.expanded.inputs:
        yield f"linear {slot.operand.label}", replace(form, linear=[*linear, slot.operand.label])
    for name in (
        name for name in form.sizes if {*checked.sizes[name].dim_names} & {*checked.split}
    ):
        yield (
            f"drop {name}",
            replace(form, sizes={k: v for k, v in form.sizes.items() if k != name}),
        )


def new_rules(edited, original):
    def key(rule):
        return rule.inputs, rule.outputs, rule.body

    known = set(map(key, original.rules)) if edited.form.sizes == original.form.sizes else ()
    return [rule for rule in edited.rules if key(rule) not in known and edited.size(rule) > 1]


def is_additive(entry, arguments, edit):
    """Whether the edit is "linear NAME", and the op on two terms of that input adds up."""
    name = edit.removeprefix("linear ")
    whole = arguments.get(name)
    is_list = isinstance(whole, list)
    whole = whole[0] if is_list else whole
    if not torch.is_tensor(whole) or not is_float(whole.dtype):
        return False
    signature = entry.spec.signature
    arguments = signature.map_tensors(
        lambda t: t.detach().float() if is_float(t.dtype) else t, arguments
    )

    def outputs(value):
        changed = arguments | {name: [value] if is_list else value}
        results = run_whole(entry.op, signature, changed).values()
        return torch.cat([y.flatten() for y in results if torch.is_tensor(y) and y.itemsize > 1])

    whole = whole.detach().float()
    terms = outputs(term := torch.randn_like(whole)), outputs(whole - term)
    bound = 1e-4 + 2 * torch.finfo(terms[0].dtype).eps * (terms[0].abs() + terms[1].abs())
    return bool(((sum(terms) - outputs(whole)).abs() <= bound).all())


@pytest.mark.slow
@pytest.mark.parametrize("entry", ENTRIES_WITH_RULES, ids=lambda e: e.spec.signature.name)
def test_every_wrong_edit_is_caught(entry):
    caught, additive, survivors = set(), set(), set()
    for arguments in samples_of(entry):
        sample = Sample.from_user_call(OpUnderTest.of(entry), arguments)
        original = Trial(sample, entry.spec.form_for(sample.infos))
        for name, form in edits(original):
            if name in caught:
                continue
            try:
                edited = Trial(sample, form)
            except (SpecError, ShardingError):
                caught.add(name)
                continue
            for failures in map(edited.refute, new_rules(edited, original)):
                if failures:
                    caught.add(name)
                    break
                if failures is None:
                    continue
                if is_additive(entry, arguments, name):
                    additive.add(name)
                else:
                    survivors.add(name)
    assert caught or additive, "no edit was tried"
    assert survivors - caught == HARMLESS.get(
        entry.spec.signature.name.removeprefix("npu::"), set()
    )
