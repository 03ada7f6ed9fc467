"""Each op's generated rules, for each form of its samples. EXPECTTEST_ACCEPT=1 rewrites them."""

from pathlib import Path

import expecttest
import pytest
from support.calls import ENTRIES_WITH_RULES

from npu_sharding import TensorInfo
from npu_sharding._notation.rules import format_rules
from npu_sharding._tools.prove.samples import samples_of

BUILT_IN = [e for e in ENTRIES_WITH_RULES if e.op.namespace in ("npu", "npu_sharding")]


@pytest.mark.parametrize("entry", BUILT_IN, ids=lambda e: e.spec.signature.name)
def test_rules(entry):
    spec, tables = entry.spec, {}
    for sample in samples_of(entry):
        infos = spec.signature.map_tensors(TensorInfo.of, sample)
        binding = spec.bind(spec.form_for(infos), infos)
        shapes = ", ".join(f"{n} {list(t.shape)}" for n, _, t in spec.signature.each_tensor(infos))
        tables.setdefault(format_rules(binding), f"{binding.expanded.checked.pattern}\n{shapes}")
    text = "\n".join(f"{title}\n\n{table}\n" for table, title in tables.items())
    golden = Path(__file__).with_name("goldens") / f"{spec.signature.name.partition('::')[2]}.txt"
    if expecttest.ACCEPT:
        golden.write_text(text)
    expecttest.TestCase().assertMultiLineEqualMaybeCppStack(golden.read_text(), text)
