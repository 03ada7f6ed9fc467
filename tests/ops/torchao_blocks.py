"""Quantise a saved tensor with torchao, and save its scales and values as bytes.

It runs in a process of its own, since to import torchao changes what transformers does.
"""

import sys

import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

x, results = torch.load(sys.argv[1]), {}
for dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2):
    for mode in (ScaleCalculationMode.FLOOR, ScaleCalculationMode.RCEIL):
        for block_size in (32, 64):
            scales, values = to_mx(x, dtype, block_size, mode)
            results[str(dtype), mode.name, block_size] = (
                values.view(torch.uint8),
                scales.view(torch.uint8),
            )
torch.save(results, sys.argv[2])
