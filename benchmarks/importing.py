"""What `import npu_sharding` adds to torch's own import, in new processes."""

import importlib.util
import os
import subprocess
import sys

from benchmarks.tables import table

PROGRAM = """
import time
start = time.perf_counter()
import torch.distributed.tensor
middle = time.perf_counter()
import npu_sharding
print(middle - start, time.perf_counter() - middle)
"""


def seconds(turns=9):
    """Return torch's and ours, of the process with the median ratio."""
    cached = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # as in an installed package
    pairs = []
    for _ in range(turns):
        output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=cached)
        pairs.append([float(number) for number in output.split()[-2:]])
    return sorted(pairs, key=lambda pair: pair[1] / pair[0])[turns // 2]


if __name__ == "__main__":
    theirs, ours = seconds()
    wheel = "with" if importlib.util.find_spec("torch_npu") else "without"
    target = "100 ms or 0.05" + " MISSED" * (ours > max(0.1, 0.05 * theirs))
    row = f"{wheel} the torch-npu wheel", theirs * 1e3, ours * 1e3, ours / theirs, target
    table("Import time, ms", ["where", "torch's", "ours", "ratio", "target"], [row])
