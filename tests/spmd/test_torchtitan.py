import json
import os
import sys
from pathlib import Path

import pytest

from devtools.processes import ROOT, torchrun

#: Where `./dev test` installs it.
TORCHTITAN = Path(sys.prefix) / "torchtitan"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not TORCHTITAN.exists(), reason="./dev test installs torchtitan 0.4.0"),
]


@pytest.fixture(scope="module")
def found():
    paths = os.pathsep.join([str(ROOT), str(TORCHTITAN)])
    run = torchrun(2, Path(__file__).with_name("titan_llama.py"), env={"PYTHONPATH": paths})
    return json.loads(run.stdout.splitlines()[-1])


def test_llama_with_fused_ops_passes_the_type_check_and_has_the_same_loss(found):
    assert found["loss"] == pytest.approx(found["unpatched loss"], rel=1e-5)
    assert found["gradient error"] < 1e-4
    forward = {"npu_rms_norm": 5, "npu_rotary_mul": 4, "npu_swiglu": 2, "npu_fusion_attention": 2}
    assert found["calls"].items() >= forward.items()
    assert sum(found["calls"].values()) == 2 * sum(forward.values())


def test_planted_placement_is_caught(found):
    assert found["planted"].startswith("npu::npu_swiglu: no rule fits these types.")
    assert "input is S(2)" in found["planted"]
