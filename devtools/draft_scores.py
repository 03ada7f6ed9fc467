"""Compare the rules that `draft` finds for an op with its true rules."""

import time
from typing import NamedTuple

import torch

import npu_sharding
from npu_sharding import ShardingError, TensorInfo
from npu_sharding._notation.binding import bind
from npu_sharding._notation.checked import check_form
from npu_sharding._notation.rules import rules_of
from npu_sharding._sharded import signature_of
from npu_sharding._tools.prove.samples import samples_of
from npu_sharding._tools.prove.simulate import run_whole


class Score(NamedTuple):
    missed: list[str]
    extra: list[str]  # drafted rules that the truth lacks
    seconds: float


def rules(signature, form, arguments, function):
    """Return the rules that need no body, by their placements of the tensors that hold values."""
    binding = bind(check_form(signature, form), signature.map_tensors(TensorInfo.of, arguments))
    results = run_whole(function, signature, arguments)
    real = {key[0] for key, v in results.items() if isinstance(v, torch.Tensor) and v.numel()}
    found = {}
    for rule in rules_of(binding)[1:]:
        if not rule.body and all(binding.sizes[dim] > 1 for dim in rule.dims):
            outputs = zip(binding.expanded.outputs, rule.outputs, strict=True)
            places = [(slot.key, place) for slot, place in outputs if slot.key in real]
            found[rule.inputs, frozenset(places)] = rule.name
    return found


def score(op, signature, truth, arguments, reference):
    start = time.process_time()
    draft = npu_sharding.draft(op, arguments, reference=reference)
    seconds = time.process_time() - start
    true, found = (rules(signature, form, arguments, op) for form in (truth, draft.forms[0]))
    missed = [name for key, name in true.items() if key not in found]
    return Score(missed, [name for key, name in found.items() if key not in true], seconds)


def score_small(case, with_reference=True):
    torch.manual_seed(0)
    signature = signature_of(case.function, case.truth.pattern, case.truth.sizes)
    arguments, reference = signature.bind(case.sample(), {}), with_reference and case.function
    return score(case.function, signature, case.truth, arguments, reference or None)


def score_built_in(entry, with_reference=True):
    """`draft` never looks at the spec, which is the truth here. Each sample is drafted alone."""
    signature, scores = entry.spec.signature, []
    for sample in samples_of(entry):
        truth = entry.spec.form_for(signature.map_tensors(TensorInfo.of, sample))
        try:
            reference = entry.reference if with_reference else None
            scores.append(score(entry.op, signature, truth, sample, reference))
        except ShardingError as error:
            scores.append(Score([str(error)], [], 0.0))
    missed, extra, seconds = zip(*scores, strict=True)
    return Score([n for m in missed for n in m], [n for e in extra for n in e], sum(seconds))
