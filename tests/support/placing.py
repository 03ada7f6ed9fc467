import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from npu_sharding.testing import distribute

R, P, S = Replicate(), Partial(), Shard


def strided(dim, blocks=2):
    return _StridedShard(dim, split_factor=blocks)


def place(mesh, tensor, *placements):
    """Replicated unless placements are given."""
    return distribute(tensor, mesh, placements or [R] * mesh.ndim)


def first_two_ranks(make_mesh):
    """Return their mesh. The other two skip the test, which is too slow to run on both pairs."""
    grid = make_mesh(2, 2, names=("outer", "inner"), timeout=240)
    if grid["outer"].get_local_rank() == 1:
        pytest.skip("the first two ranks run this test")
    return grid["inner"]


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def assert_values(actual, expected, **tolerance):
    actual = whole(actual).detach()
    expected = torch.as_tensor(expected, dtype=actual.dtype, device=actual.device)
    torch.testing.assert_close(
        actual, expected.expand(actual.shape) if expected.ndim == 0 else expected, **tolerance
    )


def compiled_on_dtensors(function, backend="aot_eager", **options):
    """Whole tensors, which give the expected values, take the eager path."""
    torch.compiler.reset()
    compiled = torch.compile(lambda *t: function(*t), backend=backend, fullgraph=True, **options)
    return lambda *t: (compiled if isinstance(t[0], DTensor) else function)(*t)


def torch_before(version):
    return torch.__version__ < version
