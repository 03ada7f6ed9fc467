"""Runs under a torchrun of their own: the harness on tests that fail, and other rank counts."""

import pytest
from support.marks import only_with_full

from devtools.processes import torchrun

FAILING = """
import torch
from torch.distributed.tensor import Partial, Shard
from npu_sharding.testing import assert_matches_whole, distribute, make_mesh, mesh

def test_fails_while_the_other_waits_in_a_collective(make_mesh):
    mesh = make_mesh(timeout=3)
    assert mesh.get_local_rank() == 0, "fault one"
    distribute(torch.ones(2), mesh, [Partial()]).full_tensor().tolist()

def test_fails_while_the_other_waits_in_the_assertion(mesh):
    assert mesh.get_local_rank() == 0, "fault two"
    assert_matches_whole(torch.neg, distribute(torch.ones(2), mesh, [Shard(0)]))

def test_next_one_is_unharmed(mesh):
    x = distribute(torch.ones(2), mesh, [Partial()])
    y = assert_matches_whole(torch.exp, x)
    torch.testing.assert_close(y.full_tensor().cpu(), torch.ones(2, device="cpu").exp())
"""


@pytest.mark.slow
def test_failure_on_one_rank_fails_all_and_hangs_none(tmp_path):
    (tmp_path / "test_failing.py").write_text(FAILING)
    done = torchrun(
        2, "--redirects", "1:3", "-m", "pytest", "-q", cwd=tmp_path, check=False, timeout=120
    )
    assert "2 failed, 1 passed" in done.stdout
    assert done.stdout.count("AssertionError: rank 1:") >= 2
    assert "fault one" in done.stdout
    assert "fault two" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [3, only_with_full(8)])
def test_generated_attention_on_other_numbers_of_ranks(ranks):
    """Three divide no usual count of heads, and a mesh of dp x cp x tp needs eight."""
    generated = "tests/distributed/test_generated_attention.py", "--seeds", "0:2"
    silent = "--redirects", ",".join(f"{rank}:3" for rank in range(1, ranks))
    done = torchrun(ranks, *silent, "-m", "pytest", "-q", "-p", "no:cacheprovider", *generated)
    assert "3 passed" in done.stdout
