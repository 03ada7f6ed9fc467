"""The second names of `Explanation`'s attributes."""

import pytest
import torch
from support.user_ops import softmax
from torch.distributed.tensor import Shard

from devtools.fake_mesh import fake_mesh, placed
from npu_sharding import explain, spec

ALIASES = ["given_placements", "work_fraction", "working_ranks"]


@pytest.fixture
def explanation():
    """Three rows arrive split by columns on four ranks, and the op can split only its rows."""
    spec(softmax, "x: b d -> y: b d", split="b")
    with fake_mesh(4) as mesh:
        return explain(softmax, placed(mesh, torch.ones(3, 2), [Shard(1)]))


def test_three_rows_keep_three_of_four_ranks_busy(explanation):
    assert explanation.inputs == {"x": ["S(0)"]}
    assert explanation.given_placements == explanation.given == {"x": ["S(1)"]}
    assert explanation.work_fraction == explanation.share == pytest.approx(1 / 3)
    assert explanation.working_ranks == explanation.working == 3


@pytest.mark.parametrize("alias", ALIASES)
def test_alias_is_read_only_and_no_json_key(explanation, alias):
    with pytest.raises(AttributeError):
        setattr(explanation, alias, None)
    assert alias not in explanation.to_dict()
