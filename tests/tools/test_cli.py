import json
import re
import sys
import textwrap

import pytest
import torch
from support.user_ops import head_means, softmax

from devtools.processes import python, started
from npu_sharding import Body, Form, ShardingError, sharded, spec
from npu_sharding._adapter import hooks
from npu_sharding._tools.cli import main
from npu_sharding._tools.cli.commands import _parser
from npu_sharding._tools.cli.parsing import parse_call
from npu_sharding._tools.names import entries_named

HUGE = "9" * 5000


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


def test_list_shows_every_option_of_a_spec(run):
    def local(x):
        """Run on a shard.

        This paragraph is left out.
        """

    def exchange(part, x):
        """Add the sums of
        all ranks."""

    def short(x):
        """The rows are short."""

    def fits(ranges):
        pass

    body = Body(exchange, split="d", all_reduces={"d": "b 1"}, strided=True, where=fits)
    options = dict.fromkeys(["when", "where", "requires", "unless"], short)
    options |= {"kernel": local, "empty": local, "plain": "x", "sequence": "b", "reads": "x"}
    spec(softmax, "x: b d -> y: b d", split="b", linear="x", body=body, **options)
    assert run("list", "tests::softmax")[1].splitlines()[2:] == [
        "  if a condition on x holds:",
        "    x: b d -> y: b d",
        "    split: b d; linear: x",
        "    plain: x",
        "    sequence: b",
        "    when: short: The rows are short.",
        "    where: short: The rows are short.",
        "    kernel: local: Run on a shard.",
        "    empty: local: Run on a shard.",
        "    body, for d: exchange: Add the sums of all ranks.",
        "      takes strided shards",
        "      all-reduces over d: [b 1]",
        "      where: fits",
        "  requires: short: The rows are short.",
        "  unless: short: The rows are short.",
        "  reads: x",
    ]


def test_list_shows_the_chips_limits(run):
    out = run("list", "npu_rotary_mul")[1]
    assert "  limit on A2, A3: a last dim below 896 (warns)" in out
    assert "  limit on 950: a last dim of at most 1024 (refuses)" in out
    assert "npu_rms_norm" not in out
    (record,) = run("list", "npu_add_rms_norm", "--json")[1]
    limit = {"takes": "no empty tensor", "chips": ["A2", "A3", "950"], "effect": "warns"}
    assert limit in record["limits"]


def test_list_names_an_unknown_op(run):
    code, _, error = run("list", "npu_rms_nrom")
    assert (code, "npu_rms_norm" in error) == (2, True)


def test_list_shows_every_case(run):
    cases = [
        Form("x: b (n d) -> y: b n", when={"heads": (2, 4)}, split="b"),
        Form("x: b (n d) -> y: b n", when=lambda x: x.ndim == 2, split="n", linear="x"),
        Form("x: *b (n d) -> y: *b n"),
    ]
    spec(head_means, cases, sizes={"heads": "n"})
    out = run("list")[1]
    assert out[out.index("tests::head_means") :].splitlines()[1:13] == [
        "  if heads is 2 or 4:",
        "    x: b (n d) -> y: b n",
        "    split: b; linear: -",
        "    sizes: heads is n",
        "  else if a condition on x holds:",
        "    x: b (n d) -> y: b n",
        "    split: n; linear: x",
        "    sizes: heads is n",
        "  else:",
        "    x: *b (n d) -> y: *b n",
        "    split: -; linear: -",
        "    sizes: heads is n",
    ]
    assert "BSH is B S (N D)" in out
    record = next(r for r in run("list", "--json")[1] if r["op"] == "tests::head_means")
    assert [case["split"] for case in record["cases"]] == [["b"], ["n"], []]
    assert (record["split"], record["depends_on_call"]) == (["b"], True)


def test_explain_on_1024_ranks(run):
    words = "explain", "torch.ops.npu.npu_swiglu", "--mesh", "8x128", "input=8,4096,8192:bf16:S0,S2"
    held = 4096 * 8192 // 128 * 2
    code, plan, _ = run(*words, "--json")
    assert (code, plan["bytes"], plan["outputs"]) == (0, held * 127 // 128, {"y": ["S(0)", "S(1)"]})
    assert run(*words)[1] == textwrap.dedent("""\
        npu::npu_swiglu on a mesh of 8x128
          mesh dim  0           1
          rule      split a[0]  split a[1]
          input     S(0)        S(2) -> S(1)
          -> y      S(0)        S(1)
        sends 520,192 bytes per rank
          all-to-all of input on mesh dim 1: 520,192 bytes
        the busiest rank does 0.0977% of the work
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
        ("npu_dtype_cast input=4:S0 dtype=290", "does not cover"),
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
        ("explain npu_swiglu input=4,8 dim={1:2} --mesh 2", "It takes int"),
        ("explain npu_swiglu input=4,8 dim=half --mesh 2", "It takes int"),
        ("explain npu_rms_norm input=4,8 gamma=8 epsilon={} --mesh 2", "It takes float"),
        (
            "explain npu_grouped_matmul x= weight=2,4,4 group_list=2:int64 group_type=0 "
            "split_item=2 --mesh 2",
            "npu_grouped_matmul",
        ),
        ("explain npu_moe_token_permute tokens=4,8 indices= --mesh 2", "npu_moe_token_permute"),
        (
            "explain npu_moe_token_unpermute permuted_tokens=4,8 sorted_indices= --mesh 2",
            "unpermute",
        ),
        pytest.param(f"explain npu_swiglu input={HUGE} --mesh 2", "past the limit", id="size"),
        pytest.param(f"explain npu_swiglu input=4:S{HUGE} --mesh 2", "no placement", id="shard"),
        pytest.param(f"explain npu_swiglu input=4 dim={HUGE} --mesh 2", "It takes int", id="dim"),
        ("explain npu_swiglu input=1000000000,1000000000 --mesh 2", "2**59 elements"),
        ("explain npu_swiglu input=4:S0/0 --mesh 2", "from 1 to 65,536"),
        ("explain npu_swiglu input=4:S0/99999999 --mesh 2", "from 1 to 65,536"),
        ("explain npu_swiglu input=4 --mesh 2000x2000", "1,048,576 ranks"),
        ("explain npu_swiglu input=4 --mesh 1x1x1x1x1x1x1x1x2", "limit of 8 dims"),
        ("explain npu_swiglu input=8,64:S0:S1 --mesh 2", "Write S0,S1"),
        ("explain npu_swiglu input=8,64:S0:S1 --mesh 2x2", "Write S0,S1"),
        ("explain npu_swiglu input=8,64:bf16:fp32 --mesh 2", "has 2 dtypes"),
        ("explain npu_swiglu input=8,4,096 --mesh 2", "not 4,096"),
        ("explain npu_fusion_attention_v3 actual_seq_qlen=2x3 --mesh 2", "its values"),
        ("check ,", "a target is empty"),
        ("check nowhere.py", "cannot import nowhere.py"),
        ("check npu_swiglo", "Did you mean 'npu_swiglu'"),
        ("check --device npu", "'npu' cannot be used here"),
    ],
)
def test_bad_input_exits_with_2(run, words, message):
    code, _, err = run(*words.split())
    assert code == 2
    assert message in err


@pytest.mark.parametrize(
    ("op", "tensor", "mesh"),
    [
        ("NPU_SWIGLU", "4,6,8:BF16:s0,S-1", "dp=2,tp=4"),
        ("torch_npu.npu_swiglu", "4X6X8:torch.bfloat16:(Shard(dim=0), Shard(dim=2))", "2*4"),
        ("npu_swiglu", "4\uff0c6\uff0c8\uff1abf16\uff1aS0\uff0cS2", "2\uff0c4"),
        ("npu::npu_swiglu", "torch.Size([4, 6, 8]):[S(0), S(-1),]:bf16", "(dp = 2, tp = 4)"),
    ],
)
def test_call_is_read_as_people_type_it(run, op, tensor, mesh):
    code, plan, _ = run("explain", op, f"input={tensor}", "--mesh", mesh, "--json")
    assert (code, plan["mesh"], plan["given"]) == (0, [2, 4], {"input": ["S(0)", "S(2)"]})
    assert plan == run("explain", "npu_swiglu", "input=4,6,8:bf16:S0,S2", "--mesh=2x4", "--json")[1]


@pytest.mark.parametrize("typed", ["S0/2", "_S(0, 2)", "(_StridedShard(dim=0, sf=2),)"])
def test_strided_shard_is_read_as_torch_prints_it(run, typed):
    plan = run("explain", "npu_swiglu", f"input=8,8:{typed}", "--mesh", 2, "--json")[1]
    assert plan["given"] == {"input": ["S(0/2)"]}


@pytest.mark.parametrize(
    ("op", "word", "value"),
    [
        ("npu_rotary_mul", "rotary_mode=half", "half"),
        ("npu_rotary_mul", "rotary_mode='half'", "half"),
        ("npu_rotary_mul", "rotate=None", None),
        ("npu_dtype_cast", "dtype=half", torch.float16),
        ("npu_cross_entropy_loss", "reduction=none", "none"),
        ("npu_cross_entropy_loss", "return_zloss=true", True),
        ("npu_cross_entropy_loss", "return_zloss=0", False),
        ("npu_moe_token_permute", "num_out_tokens=none", None),
        ("npu_fusion_attention", "actual_seq_qlen=2,5", [2, 5]),
        ("npu_fusion_attention", "actual_seq_qlen=5", [5]),
        ("npu_rms_norm", "epsilon=1e-5", 1e-5),
    ],
)
def test_scalar_is_read_by_the_schemas_type(op, word, value):
    entry, name = entries_named(op)[0], word.partition("=")[0]
    rest = [
        f"{p.name}=4"
        for p in entry.spec.signature.parameters.values()
        if p.required and p.name != name
    ]
    found = parse_call(entry, [*rest, word], (2,))[0][name]
    assert (found, type(found)) == (value, type(value))


def test_explain_takes_a_sharded_function(run):
    @sharded("x: b d -> y: b d", split="b", requires=lambda mode: mode == "half")
    def cli_function(x, times=1, mode="full"):
        return x * times

    words = "cli_function", "x=4,4:S0", "times=2", "mode=half", "--mesh=2", "--json"
    assert run("explain", *words)[1]["outputs"] == {"y": ["S(0)"]}


SPEC = "npu_sharding.spec(softmax, 'x: b d -> y: b d', split='b', samples=samples)"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (f"samples = None\n{SPEC}\nsys.exit(0)", r"calls sys.exit\(0\) as it is imported"),
        (f"def samples(): sys.exit(0)\n{SPEC}", r"samples at .*mine.py:3 raised SystemExit"),
        (f"def samples(): return 1 / 0\n{SPEC}", "samples.*ZeroDivisionError"),
    ],
    ids=["exit on import", "exit in samples", "error in samples"],
)
def test_file_that_cannot_be_checked_exits_with_2(run, tmp_path, monkeypatch, code, message):
    monkeypatch.setenv("HOME", str(tmp_path))
    imports = "import sys, npu_sharding\nfrom support.user_ops import softmax\n"
    (tmp_path / "mine.py").write_text(imports + code)
    found, data, _ = run("check", "~/mine.py", "--json")
    assert found == 2
    assert re.search(message, data["error"])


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


@pytest.mark.parametrize("ends", ["32,64", "[32, 64]:int64", "16,64", "32,60,7"])
def test_tensor_that_the_spec_reads_is_typed_by_its_values(run, ends):
    """The older op takes the same ends as a list of ints."""
    words = [f"{name}=64,4,16:S0" for name in ("query", "key", "value")]
    words += ["head_num=4", "input_layout=TND", "--mesh=2", "--json"]

    def plan(op, ends):
        code, data, _ = run(
            "explain", op, f"actual_seq_qlen={ends}", f"actual_seq_kvlen={ends}", *words
        )
        return code, data.get("rules"), data.get("bytes")

    found = plan("npu_fusion_attention_v3", ends)
    assert found == plan("npu_fusion_attention", ends.partition(":")[0])
    assert (found[2] == 0) == ("32" in ends and "64" in ends)


def test_explain_raises_what_a_check_of_the_plan_raises(run, monkeypatch):
    def refuse(plan):
        raise ShardingError("no plan will do")

    monkeypatch.setattr(hooks, "plan_checks", [refuse])
    code, _, err = run("explain", "npu_swiglu", "input=4,8:S0", "--mesh=2")
    assert (code, err) == (2, "npu-sharding: no plan will do\n")


@pytest.mark.parametrize(
    ("typed", "chip"),
    [("a2", "A2"), ("910B", "A2"), ("Ascend910B3", "A2"), ("910c", "A3"), ("Ascend 950", "950")],
)
def test_chip_has_several_names(typed, chip):
    assert _parser().parse_args(["check", "--chip", typed]).chip == chip


SPECS = """
import npu_sharding
{imports}

@npu_sharding.sharded("x: b d -> y: b d", split="b")
def right(x):
    return kernel(x)

@npu_sharding.sharded("x: b d -> y: b d", split="d")
def wrong(x):
    return kernel(x)

class Layer:
    @npu_sharding.sharded("x: b d -> y: b d", split="b", samples=lambda: [])
    def forward(self, x):
        return kernel(x)
"""


@pytest.fixture
def write_kit(tmp_path, monkeypatch):
    """Write a package `kit` with a kernel, and a file of specs in it."""

    def write(file, imports, init=""):
        (path := tmp_path / file).parent.mkdir(parents=True)
        path.write_text(SPECS.format(imports=imports))
        (tmp_path / "kit/kernels.py").write_text("def kernel(x): return x.softmax(1)")
        if init is not None:
            (tmp_path / "kit/__init__.py").write_text(init)
        return path

    monkeypatch.setattr(sys, "path", list(sys.path))
    yield write
    for name in [n for n in sys.modules if n.partition(".")[0] in ("kit", "kernels", "specs")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("file", "imports", "init"),
    [
        ("kit/specs.py", "from .kernels import kernel", ""),
        ("kit/specs.py", "from .kernels import kernel", None),
        ("kit/specs.py", "from .kernels import kernel", "from . import specs"),
        ("kit/inner/specs.py", "from ..kernels import kernel", ""),
        ("kit/specs.py", "from kit.kernels import kernel", ""),
        ("kit/specs.PY", "from kernels import kernel", ""),
    ],
)
def test_file_is_imported_as_its_author_would(run, write_kit, file, imports, init):
    code, data, _ = run("check", write_kit(file, imports, init), "--json")
    assert (code, [report["ok"] for report in data["reports"][:2]]) == (1, [True, False])


def test_check_and_explain_take_one_name_of_a_file(run, write_kit):
    path = write_kit("kit/specs.py", "from kernels import kernel")
    assert [run("check", f"{path}:{name}")[0] for name in ("right", "wrong")] == [0, 1]
    assert "'kernel' in" in run("check", f"{path}:kernel")[2]
    for name in ("right", "Layer.forward"):
        plan = run("explain", f"{path}:{name}", "x=4,4:S0", "--mesh=2", "--json")[1]
        assert plan["rules"] == ["split b"]


@pytest.mark.slow
def test_package_with_an_entry_point_is_checked_without_the_wheel(tmp_path, write_kit):
    write_kit("kit/specs.py", "from kit.kernels import kernel", "import npu_sharding")
    (info := tmp_path / "kit-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: kit\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[npu_sharding.specs]\nkit = kit.specs\n")
    (tmp_path / "on_npu.py").write_text(
        SPECS.format(imports="from torch_npu import npu_fast_gelu as kernel")
    )
    words = "-m", "npu_sharding", "check", "kit.specs", "on_npu.py:wrong", "--json"
    with started(*words, cwd=tmp_path) as finish:
        reports = json.loads(finish(check=False).stdout)["reports"]
    verdicts = {report["op"]: report["ok"] for report in reports}
    assert (verdicts["kit.specs::right"], verdicts["kit.specs::wrong"]) == (True, False)
    assert verdicts["on_npu::wrong"]  # GELU works on each element, so any dim splits


@pytest.mark.slow
def test_module_entry():
    assert "replay" in python("-m", "npu_sharding", "--help").stdout
