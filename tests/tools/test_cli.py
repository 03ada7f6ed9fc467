import json
import textwrap

import pytest
from support.processes import python

from npu_sharding._tools.cli import main


@pytest.fixture
def run(capsys):
    def run(*words):
        code = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in words else out, err

    return run


def test_list(run):
    code, records, _ = run("list", "--json")
    norm = next(record for record in records if record["op"] == "npu::npu_rms_norm")
    assert (code, norm["rule"], norm["split"]) == (0, "npu_sharding", ["b", "n"])
    assert "input: *b *n, gamma: *n -> y: *b *n" in run("list")[1]


def test_explain_on_1024_ranks(run):
    words = "explain", "torch.ops.npu.npu_swiglu", "--mesh", "8x128", "input=8,4096,8192:bf16:S0,S2"
    held = 4096 * 8192 // 128 * 2
    code, plan, _ = run(*words, "--json")
    assert (code, plan["bytes"], plan["outputs"]) == (0, held * 127 // 128, {"y": ["S(0)", "S(1)"]})
    assert run(*words)[1] == textwrap.dedent("""\
        npu::npu_swiglu on a mesh of 8x128
          mesh dim  0         1
          rule      split d0  split d1
          input     S(0)      S(2) -> S(1)
          -> y      S(0)      S(1)
        sends 520,192 bytes per rank
          all-to-all of input on mesh dim 1: 520,192 bytes
        'input' cannot stay S(2) on mesh dim 1: that dim is broadcast, or packed behind a number.
        """)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("npu_rms_norm input=8,8:P gamma=8", "does not list it in linear="),
        ("npu_moe_token_permute tokens=8,8:Shard(0) indices=8:int32", "does not split 't'"),
        ("npu_rms_norm input=8,64:S0 gamma=64:S0", "that costs"),
        (
            "npu_fusion_attention query=4,8,16:S2 key=4,8,16 value=4,8,16 head_num=2 "
            "input_layout=BSH",
            "does not divide among 4 ranks",
        ),
        ("npu_dtype_cast input=4:S0 dtype=290", "does not cover this call"),
    ],
)
def test_explain_says_why(run, words, reason):
    assert reason in run("explain", *words.split(), "--mesh", 4)[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("explain npu_rmsnorm input=4 --mesh 2", "Did you mean 'npu_rms_norm'"),
        ("explain npu_rms_norm input=4,8:S2 gamma=8 --mesh 2", "has 2 dims"),
        ("explain npu_rms_norm input=4,8:S0 gamma=8 --mesh 2x2", "has 1 placements"),
        ("explain npu_rms_norm input=4,8:Q gamma=8 --mesh 2", "no dtype and no placement"),
        ("explain npu_rms_norm input=4,8 gamma=7 --mesh 2", "'gamma' is [7]"),
        ("explain npu_rms_norm input=4,8 --mesh 2", "'gamma' is missing"),
        ("explain npu_rms_norm input=4,8 gamma=8 --mesh 0", "from 1 up"),
        ("explain npu_swiglu input=4,8 dim=x --mesh 2", "wrong type"),
        ("check nowhere.py", "cannot import nowhere.py"),
        ("check npu_swiglo", "Did you mean 'npu_swiglu'"),
        ("check --device npu", "'npu' cannot be used here"),
    ],
)
def test_bad_input_exits_with_2(run, words, message):
    code, _, err = run(*words.split())
    assert code == 2
    assert message in err


def test_check_shows_progress(run):
    code, out, err = run("check", "npu_swiglu", "npu::npu_gemma_rms_norm")
    assert (code, out.splitlines()[-1]) == (0, "2 of 2 specs hold on cpu.")
    assert "[2/2] npu::npu_gemma_rms_norm" in err


@pytest.mark.parametrize(("split", "code"), [("b", 0), ("d", 1)])
def test_check_of_a_users_file_makes_up_its_samples(run, tmp_path, split, code):
    (file := tmp_path / f"specs_{split}.py").write_text(
        "from support.user_ops import softmax\nimport npu_sharding\nprint('noise')\n"
        f"npu_sharding.spec(softmax, 'x: b d -> y: b d', split='{split}')\n"
    )
    found, data, _ = run("check", file, "--json")
    assert (found, data["ok"], data["reports"][0]["op"]) == (code, not code, "tests::softmax")


def test_module_entry():
    assert "replay" in python("-m", "npu_sharding", "--help").stdout
