"""Join the other ranks of a torchrun job, on the device that `--device` names."""

import os
from contextlib import contextmanager

import torch
import torch.distributed as dist

#: Each kind of device, with its backend.
DEVICES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


def say(text):
    """Print on the first rank only."""
    if dist.get_rank() == 0:
        print(text)


@contextmanager
def ranks(device):
    """Start the default process group, and destroy it at the end."""
    if device != "cpu":
        module = getattr(torch, device, None)
        if module is None or not module.is_available():
            raise SystemExit(f"This torch finds no {device} device. Pass --device cpu.")
        module.set_device(int(os.environ["LOCAL_RANK"]) % module.device_count())
    dist.init_process_group(DEVICES[device])
    yield device
    dist.barrier()  # gloo may deadlock if it is shut down right after a collective
    dist.destroy_process_group()
