"""What programs that were written against a released version rely on. It never shrinks."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import torch
from support import user_ops as my
from torch.distributed.tensor import Shard

import npu_sharding
from devtools.fake_mesh import fake_mesh, placed
from npu_sharding import debug
from npu_sharding._tools.cli import main

HERE = Path(__file__).parent
#: `*` starts the keyword-only parameters.
SIGNATURES = {
    "spec": "op pattern * split='' linear=() sizes=None where=None body=None kernel=None"
    " samples=None backward=None reference=None when=None requires=None unless=None layouts=None"
    " plain='' sequence='' reads='' empty=None",
    "Form": "pattern * split='' linear=() sizes=<factory> where=None body=None kernel=None"
    " when=None layouts=None plain='' sequence='' empty=None",
    "Body": "run * split all_reduces=<factory> backward=None strided=False empty=False where=None",
    "sharded": "pattern **options",
    "draft": "op *samples * reference=None",
    "stand_in": "chip=None",
    "Part.ranks": "self dim",
    "Part.runs": "self dim",
    "TensorInfo": "shape dtype requires_grad=False",
    "TensorInfo.size": "self dim=None",
    "Part.size": "self dim",
    "Part.offset": "self dim",
    "Part.splits": "self dim",
    "Part.all_reduce": "self tensor dim op='sum'",
    "Part.index": "self dim",
    "Part.all_gather": "self tensor dim",
    "Part.shift": "self tensor dim by=1",
    "Part.group": "self dim",
    "check": "op *args **kwargs",
    "explain": "op *args **kwargs",
    "enable": "",
    "disable": "",
    "debug.check_accuracy": "report_dir='npu_sharding_report' * ops='all' every=1 rtol=None"
    " atol=None replay_mib=256",
    "debug.fallback": "*ops",
    "debug.log_plans": "",
    "debug.strict": "",
    "debug.traffic": "",
    "library.declare": "schema outputs **dtypes",
    "library.Operator": "schema outputs **dtypes",
    "library.Operator.amend": "self when=None **options",
    "library.Operator.formula": "self function",
    "library.Operator.differentiate": "self backward of='' **given",
    "library.Operator.mutates": "self name",
    "library.communicator": "hcom world_size=None",
    "library.helper_op": "schema kernel fake=None backward=None setup_context=None",
    "spmd.enable": "",
    "spmd.disable": "",
    "library.add": "terms constant=0.0",
    "library.transposable": "tensor",
    "library.Operator.spec": "self pattern **options",
    "library.Operator.reference": "self function",
    "library.Operator.fake": "self function",
    "library.Operator.derivative": "self function * also_on_npu=False",
    "library.Operator.missing_derivative": "self function",
    "library.Operator.no_derivative": "self",
    "moe.dispatch": "tokens expert_ids probs * num_experts mesh=None tp_mesh=None padding_id=-1"
    " min_rows=0",
    "moe.combine": "rows route * apply_probs=True",
    "moe.Route.local": "self weight",
    "testing.distribute": "tensor mesh placements",
    "testing.assert_matches_whole": "op *args **kwargs",
}
NAMES = """TensorInfo.of TensorInfo.ndim TensorInfo.dim TensorInfo.numel __version__ moe.Route
    TensorInfo.stride TensorInfo.dim_order testing.mesh testing.make_mesh op_specs"""
VARIABLES = """CHECK_ACCURACY CHECK_OPS CHECK_EVERY RTOL ATOL REPORT_DIR REPLAY_MIB FALLBACK_LIST
    STRICT TRAFFIC LOG TEST_DEVICE"""
COLUMNS = """order op file line shapes dtypes placements status cause tensor differing elements
    max_abs_diff max_abs_at max_rel_diff max_rel_at detail"""


def words_of(function):
    positional, by_name = [], []
    for p in inspect.signature(function).parameters.values():
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        word = stars + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        (by_name if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else positional).append(word)
    return positional, by_name


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_takes_every_released_call(name):
    positional, by_name = words_of(pkgutil.resolve_name(f"npu_sharding.{name}"))
    before, _, after = SIGNATURES[name].partition(" * ")
    released = [word for word in before.split() if not word.startswith("**")]
    assert positional[: len(released)] == released
    assert {*before.split(), *after.split()} <= {*positional, *by_name}
    assert all(
        "=" in word or "**" in word
        for word in {*positional, *by_name} - {*SIGNATURES[name].split()}
    )


def test_names_and_exceptions():
    assert all(pkgutil.resolve_name(f"npu_sharding.{name}") for name in NAMES.split())
    assert issubclass(npu_sharding.SpecError, ValueError)
    assert issubclass(npu_sharding.ShardingError, RuntimeError)
    with debug.traffic() as totals:
        assert (totals.total, totals.bytes, totals.calls) == (0, {}, {})


def test_variables_and_columns():
    from npu_sharding._tools.watch import csv_report, environment

    assert set(VARIABLES.split()) <= set(environment._NAMES)
    assert list(csv_report.COLUMNS[:17]) == COLUMNS.split()


def run(capsys, *words):
    code = main(["--json", *map(str, words)])
    return code, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("words", "code", "path", "keys"),
    [
        ("list", 0, [0], "op kernel rule replaces_a_rule depends_on_call pattern split linear"),
        ("list", 0, [0], "cases by_example"),
        ("list", 0, [0, "cases", 0], "when layouts pattern split linear"),
        ("draft tests::softmax x=4,6:fp32 --device cpu", 0, [], "code forms assumptions"),
        ("draft tests::softmax x=4,6", 0, ["forms", 0], "pattern split linear sizes when"),
        ("check npu_dtype_cast_ --chip A2", 0, ["reports", 0], "basis finished"),
        (
            "explain npu_rms_norm input=8,8:bf16:P gamma=8 --mesh 2 --import json",
            0,
            [],
            "op mesh bytes rules given inputs outputs transfers reasons share working",
        ),
        (
            "explain npu_rms_norm input=8,8:P gamma=8 --mesh 2",
            0,
            ["transfers", 0],
            "tensor collective mesh_dim bytes",
        ),
        ("check npu_dtype_cast_ --device cpu", 0, [], "ok device reports"),
        (
            "check npu_dtype_cast_",
            0,
            ["reports", 0],
            "ok op cases gradient_cases failures advice notes",
        ),
        (
            "check tests::softmax",
            1,
            ["reports", 0, "failures", 0],
            "op problem rule mesh placements output differing largest",
        ),
        ("check no_such_op", 2, [], "ok error"),
    ],
)
def test_flags_exit_codes_and_json_keys(capsys, words, code, path, keys):
    npu_sharding.spec(my.softmax, "x: b d -> y: b d", split="d")
    found, data = run(capsys, *words.split())
    for step in path:
        data = data[step]
    assert (found, set(keys.split()) - set(data)) == (code, set())


def test_draft_finds_samples_and_a_reference_by_name(capsys, tmp_path):
    (file := tmp_path / "released_draft.py").write_text(
        "import torch\ndef double(x): return x * 2\ndef calls(): return [(torch.randn(4),)]\n"
    )
    code, data = run(capsys, "draft", f"{file}:double", "--samples=calls", "--reference=double")
    assert (code, data["forms"][0]["linear"]) == (0, ["x"])


def test_version_is_written_in_one_place(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out.strip() == npu_sharding.__version__
    for name in ("setup.py", "pyproject.toml"):
        assert npu_sharding.__version__ not in (HERE.parents[1] / name).read_text()


def test_replay_file_that_the_release_wrote(capsys):
    """Its watch caught a softmax that was split along the normalised dim, on ones [2, 4]."""
    npu_sharding.spec(my.softmax, "x: b d -> y: b d", split="d")
    code, data = run(capsys, "replay", HERE / "replay_1.pt", "--top", 1, "--device", "cpu")
    assert (code, data["op"], data["cause"]) == (1, "tests::softmax", "rule")
    assert {"recorded", "finding"} <= set(data)
    (largest,) = data["largest"]
    assert (largest["actual"], largest["expected"], largest["difference"]) == (0.5, 0.25, 0.25)
    assert len(largest["index"]) == 2
    assert torch.load(HERE / "replay_1.pt", weights_only=True)["version"] == 1


def test_types_of_the_tools_results_can_be_imported():
    from npu_sharding import Draft, Explanation, Failure, Report, Transfer

    npu_sharding.spec(my.softmax, "x: b d -> y: b d", split="d")
    report = npu_sharding.check(my.softmax, torch.randn(4, 6))
    assert (type(report), type(report.failures[0])) == (Report, Failure)
    assert type(npu_sharding.draft(lambda x: -x, (torch.randn(4),))) is Draft
    with fake_mesh(2) as mesh:
        plan = npu_sharding.explain(my.softmax, placed(mesh, torch.ones(2, 6), [Shard(0)]))
    assert (type(plan), type(plan.transfers[0])) == (Explanation, Transfer)
