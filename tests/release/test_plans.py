"""The rules and planned bytes of commit fe65d05. plans.jsonl holds its `record` of each call."""

import json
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
        plans.append([plan.bytes, " ".join(map(str, plan.outputs[0]))])
    rules = {
        " ".join(map(str, (*rule.inputs, "->", *rule.outputs, *["body"] * bool(rule.body))))
        for rule in rules_of(call.binding)
    }
    return {"call": text, "rules": sorted(rules), "plans": plans}


#: The ops that have gained rules, with what tells those: a strided shard of a packed dim.
GAINED = {
    "npu_swiglu": "/",
    "npu_swiglu_backward": "/",
    "npu_fusion_attention": "/",
    "npu_fusion_attention_grad": "/",
}


@pytest.mark.parametrize("op", dict.fromkeys(call.split()[0] for call in CALLS))
def test_rules_and_bytes_are_the_released_ones(op):
    frozen = {line["call"]: line for line in map(json.loads, FROZEN.read_text().splitlines())}
    for call in (call for call in CALLS if call.split()[0] == op):
        found = record(call)
        found["rules"] = [rule for rule in found["rules"] if GAINED.get(op, "none") not in rule]
        assert found == frozen[call]
