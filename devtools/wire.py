"""Count the bytes that a rank sends, as a device's ring collectives would send them."""

from contextlib import ExitStack
from unittest import mock

import torch.distributed as dist
from torch.distributed.tensor import DTensor, placement_types
from torch.utils._python_dispatch import TorchDispatchMode


class Wire(TorchDispatchMode):
    """`sent` lists (collective, bytes) for everything that is sent inside the block."""

    def __init__(self):
        super().__init__()
        self.sent = []
        self._patches = ExitStack()

    @property
    def bytes(self):
        return sum(size for _, size in self.sent)

    def __enter__(self):
        original = placement_types.shard_dim_alltoall

        def as_on_a_device(tensor, gather_dim, shard_dim, mesh, mesh_dim):
            """On a CPU, DTensor makes this all-to-all out of an all-gather."""
            before, ranks = len(self.sent), mesh.size(mesh_dim)
            result = original(tensor, gather_dim, shard_dim, mesh, mesh_dim)
            self.sent[before:] = [("all-to-all", tensor.nbytes * (ranks - 1) // ranks)]
            return result

        self._patches.enter_context(
            mock.patch.object(placement_types, "shard_dim_alltoall", as_on_a_device)
        )
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # let DTensor turn it into local ops first
        name = func.name().partition("::")[2]
        if func.namespace == "_c10d_functional" and not name.startswith(("wait", "_wrap")):
            self.sent.append(_cost(name, *args))
        return func(*args, **(kwargs or {}))


def _cost(name, tensor, *rest):
    group = rest[-1]
    group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
    ranks, size = group.size(), tensor.nbytes
    if name == "all_to_all_single":
        own = rest[1][group.rank()] * size // max(len(tensor), 1)
        return "all-to-all", size - own
    return {
        "all_reduce": ("all-reduce", 2 * (ranks - 1) * size // ranks),
        "all_gather_into_tensor": ("all-gather", (ranks - 1) * size),
        "reduce_scatter_tensor": ("reduce-scatter", (ranks - 1) * size // ranks),
    }[name]
