"""A mesh on torch's fake process group, which sends nothing. This process is one of its ranks."""

import math
from contextlib import contextmanager

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextmanager
def fake_mesh(*shape, rank=0, device="cpu"):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=math.prod(shape))
    try:
        yield init_device_mesh(device, shape)
    finally:
        dist.destroy_process_group()


def placed(mesh, local, placements=None):
    return DTensor.from_local(local, mesh, placements or [Replicate()] * mesh.ndim)
