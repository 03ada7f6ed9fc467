"""The rules and planned bytes that were released. plans.jsonl holds the `record` of each call."""

import json
import sys
from pathlib import Path

import pytest
from frozen_calls import CALLS, placed
from support.plans import call_of

from npu_sharding._notation.rules import rules_of
from npu_sharding._planning.search import choose

FROZEN = Path(__file__).with_name("plans.jsonl")


def record(text):
    plans = []
    for mesh, words in placed(text):
        call = call_of(text.split()[0], " ".join(words), mesh)
        plan = choose(call)
        plans.append([plan.bytes, plan.deferred_bytes, " ".join(map(str, plan.final_outputs[0]))])
    rules = {
        " ".join(map(str, (*rule.inputs, "->", *rule.outputs, *["body"] * bool(rule.body))))
        for rule in rules_of(call.binding)
    }
    return {"call": text, "rules": sorted(rules), "plans": plans}


def frozen_and_found(op):
    frozen = {line["call"]: line for line in map(json.loads, FROZEN.read_text().splitlines())}
    return [(frozen[call], record(call)) for call in CALLS if call.split()[0] == op]


OPS = dict.fromkeys(call.split()[0] for call in CALLS)


@pytest.mark.parametrize("op", OPS)
def test_plans_are_the_released_ones_or_send_less(op):
    """A plan's cost is its bytes, and those that it leaves to reductions and gradients."""
    if "attention" in op and "torch_npu" in sys.modules:
        pytest.skip("torch_npu's Meta kernels give other outputs")
    for frozen, found in frozen_and_found(op):
        assert found["rules"] == frozen["rules"]
        for now, released in zip(found["plans"], frozen["plans"], strict=True):
            assert now == released or sum(now[:2]) < sum(released[:2]), frozen["call"]
