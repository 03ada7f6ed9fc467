"""`check` passes each built-in spec, and catches every single wrong edit of it."""

from dataclasses import replace

import pytest

from npu_sharding import SpecError, TensorInfo, check, spec
from npu_sharding._adapter import registry
from npu_sharding._notation.pattern import Pattern
from npu_sharding._notation.rules import rules_of
from npu_sharding._tools.prove.samples import check_samples, samples_of

each_op = pytest.mark.parametrize(
    "entry", registry.entries.values(), ids=lambda e: e.spec.signature.name
)

#: Edits that leave the spec right. Unless it takes a mean, this gradient is linear in the weights.
HARMLESS = {"npu_cross_entropy_loss_backward": {"linear weight"}}


@each_op
def test_spec_holds(entry):
    report = check_samples(entry)
    assert report.ok, report


def edits(form, binding):
    checked = binding.expanded.checked
    pattern, linear = (
        checked.pattern,
        [form.linear] if isinstance(form.linear, str) else list(form.linear),
    )

    def with_outputs(outputs):
        return str(Pattern(pattern.inputs, tuple(outputs)))

    def plainly_split(name):
        return " ".join([*(n for n in checked.split if n not in checked.body_split), name])

    for name in dict.fromkeys(n for slot in binding.expanded.inputs for n in slot.operand.held):
        if name not in checked.split:
            for word in ("sums", "sames"):
                outputs = [
                    o
                    if o.role != "tensor" or name in o.held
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
            if "unused" not in "".join(output.held):  # an empty tensor is its own sum
                yield f"swap {name} of {output.name}", replace(form, pattern=with_outputs(outputs))
    for slot in binding.expanded.inputs:
        yield f"linear {slot.operand.label}", replace(form, linear=[*linear, slot.operand.label])
    for name in form.sizes:
        yield (
            f"drop {name}",
            replace(form, sizes={k: v for k, v in form.sizes.items() if k != name}),
        )


def signature_of(binding):
    return {
        (rule.inputs, rule.outputs, rule.body)
        for rule in rules_of(binding)
        if rule.dim is None or binding.sizes[rule.dim] > 1
    }


@pytest.mark.slow
@each_op
def test_every_wrong_edit_is_caught(entry):
    original, caught, survivors = entry.spec, set(), set()
    for sample in samples_of(entry):
        infos = original.signature.map_tensors(TensorInfo.of, sample)
        form = original.form_for(infos)
        binding = original.bind(form, infos)
        for name, edited in edits(form, binding):
            try:
                spec(entry.op, lambda edited=edited: edited)
                is_same = signature_of(original.bind(edited, infos)) == signature_of(binding)
            except (SpecError, RuntimeError):
                caught.add(name)
                continue
            if name not in caught and not (is_same and edited.sizes == form.sizes):
                (survivors if check(entry.op, **sample).ok else caught).add(name)
    assert caught
    assert survivors - caught == HARMLESS.get(
        entry.spec.signature.name.removeprefix("npu::"), set()
    )
