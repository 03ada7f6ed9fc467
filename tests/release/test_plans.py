"""The rules and planned bytes of commit fe65d05. plans.jsonl holds its `record` of each call."""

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
        plans.append([plan.bytes, " ".join(map(str, plan.outputs[0]))])
    rules = {
        " ".join(map(str, (*rule.inputs, "->", *rule.outputs, *["body"] * bool(rule.body))))
        for rule in rules_of(call.binding)
    }
    return {"call": text, "rules": sorted(rules), "plans": plans}


def frozen_and_found(op):
    frozen = {line["call"]: line for line in map(json.loads, FROZEN.read_text().splitlines())}
    return [(frozen[call], record(call)) for call in CALLS if call.split()[0] == op]


OPS = dict.fromkeys(call.split()[0] for call in CALLS)


@pytest.mark.parametrize("op", [op for op in OPS if "attention" not in op])
def test_rules_and_bytes_are_the_released_ones(op):
    """SwiGLU has gained a rule, for a strided shard of its packed dim."""
    for frozen, found in frozen_and_found(op):
        found["rules"] = [rule for rule in found["rules"] if not ("swiglu" in op and "/" in rule)]
        assert found == frozen


@pytest.mark.skipif("torch_npu" in sys.modules, reason="its Meta kernels give other outputs")
@pytest.mark.parametrize("op", [op for op in OPS if "attention" in op])
def test_attention_keeps_its_rules_and_sends_more_only_to_keep_a_sequence_or_employ_a_rank(op):
    for frozen, found in frozen_and_found(op):
        assert set(frozen["rules"]) <= set(found["rules"])
        plans = zip(placed(frozen["call"]), frozen["plans"], found["plans"], strict=True)
        for (mesh, words), (old_bytes, old_places), (new_bytes, _) in plans:
            layout = words[4].partition("=")[2]
            query = words[0].rpartition(":")[2].split(",")
            by_sequence = f"S{layout.replace('T', 'S').index('S')}" in query
            pairs = list(zip(query, old_places.split(), strict=True))
            was_idle = any(came != "R" and left in ("R", "P") for came, left in pairs)
            was_idle |= mesh == (3,) and old_places == f"S({layout.find('B')})"  # 4 as 2, 2 and 0
            assert new_bytes <= old_bytes or by_sequence or was_idle, (mesh, words)
