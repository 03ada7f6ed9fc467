"""The meshes that the fixtures make for a device. Without one, their groups are gloo's."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.placing import P, S, assert_values, place

from devtools.processes import ROOT
from npu_sharding._tools.harness.ranks import default_device, world
from npu_sharding.testing import assert_matches_whole


def test_cpu_and_device_meshes_share_a_test(make_mesh):
    meshes = make_mesh(2, 2, device="cpu"), make_mesh(2, 2)
    for grid, device in zip(meshes, ("cpu", default_device()), strict=True):
        x = place(grid, torch.arange(4.0), P, S(0)).full_tensor()
        assert x.device.type == device
        assert_values(x, [0, 1, 2, 3])


def test_new_groups_join_the_ranks_of_each_dim(mesh):
    grid = world._with_new_groups(mesh.device_type, (2, 2), ("dp", "tp"))
    rank = dist.get_rank()
    assert dist.get_process_group_ranks(grid["dp"].get_group()) == [rank % 2, rank % 2 + 2]
    assert dist.get_process_group_ranks(grid["tp"].get_group()) == [[0, 1], [2, 3]][rank // 2]
    assert_values(place(grid, torch.arange(4.0), S(0), P), [0, 1, 2, 3])


def test_new_groups_time_out(make_mesh, monkeypatch):
    with monkeypatch.context() as patch:
        dist.barrier(make_mesh(device="cpu").get_group())
        patch.setattr(world, "timeout", timedelta(seconds=3))
        group = world._with_new_groups("cpu", (4,), None).get_group()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 3000ms"):
            dist.all_reduce(torch.ones(1, device="cpu"), group=group)


def test_absent_device_is_named(make_mesh):
    with pytest.raises(ValueError, match="no 'tpu' device here"):
        make_mesh(device="tpu")


def test_example_of_the_testing_page_passes(mesh):
    scope = {}
    exec((ROOT / "docs" / "testing.md").read_text().split("```python")[1].split("```")[0], scope)
    scope["test_norm_of_a_partial_sum"](mesh)


def test_output_that_one_rank_lacks_is_named(mesh):
    with pytest.raises(AssertionError, match=r"output\[1\]: a DTensor on some ranks"):
        assert_matches_whole(
            lambda x: (x, x if dist.get_rank() else None), place(mesh, torch.ones(4))
        )
