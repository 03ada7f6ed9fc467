"""Our own tools on the device. CI also runs `check --device npu` on every spec."""

import torch
from torch.distributed.tensor import Replicate

from devtools.fake_mesh import fake_mesh, placed
from npu_sharding import debug
from npu_sharding._tools.cli import main


def test_check_allows_for_the_rows_that_a2_does_not_hand_back(capsys):
    assert main(["check", "_npu_moe_token_unpermute", "--device", "npu"]) == 0
    assert "1 of 1 specs hold on npu" in capsys.readouterr().out


def test_accuracy_watch_allows_for_them_too(tmp_path):
    with fake_mesh(1, device="npu") as mesh, debug.check_accuracy(tmp_path) as watch:
        rows, order = torch.randn(2, 4), torch.tensor([1, 0], dtype=torch.int32)
        inputs = [placed(mesh, tensor.npu(), [Replicate()]) for tensor in (rows, order)]
        y, saved = torch.ops.npu._npu_moe_token_unpermute(*inputs)
    assert (saved, y.to_local().tolist()) == (None, rows.flip(0).tolist())
    assert watch.counts == {"PASS": 1}
