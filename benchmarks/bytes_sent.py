"""MiB that a rank sends with our rules and with torch-npu's, as JSON.

torchrun --standalone --nproc-per-node 4 -m benchmarks.bytes_sent
"""

import json

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import npu_sharding
from devtools.byte_cases import CASES, expert_parallel, measure


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (4,))
    ours = [measure(case, mesh) for case in CASES]
    experts = expert_parallel(mesh)
    npu_sharding.disable()
    peer = [measure(case, mesh) for case in CASES]
    if dist.get_rank() == 0:
        rows = [(c.name, a, b, c.target) for c, a, b in zip(CASES, peer, ours, strict=True)]
        print(json.dumps({"rules": rows, "experts": experts}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
