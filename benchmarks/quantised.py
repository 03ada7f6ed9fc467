"""MiB that a rank sends for a layer of experts in MXFP8, with our rule and with torch-npu's.

torch-npu has no rule for the quantisers, so in its run those keep ours, and only the grouped
matmuls go to its rule. gloo could not carry the fp8 that it gathers, so the process group is fake.
"""

from unittest import mock

import npu_sharding
from devtools import quantised_layers
from devtools.fake_mesh import fake_mesh
from examples import mxfp8

SIZES = {"tokens": 1024, "hidden": 512, "inner": 1024, "experts": 8}
grouped_matmul = mxfp8.grouped_matmul


def by_torch_npus_rule(*args):
    npu_sharding.disable()
    try:
        return grouped_matmul(*args)
    finally:
        npu_sharding.enable()


def mebibytes():
    """Return those of torch-npu's rule, of ours, and of ours for the same layer in bf16."""
    layer = quantised_layers.LAYERS["experts, tensor parallel"]

    def sent(product):
        collectives, _ = quantised_layers.run(layer, product, mesh, **SIZES)
        return sum(size for _, size in collectives) / 2**20

    with fake_mesh(4) as mesh:
        with mock.patch.object(mxfp8, "grouped_matmul", by_torch_npus_rule):
            peer = sent(layer.product.in_mxfp8)
        return peer, sent(layer.product.in_mxfp8), sent(layer.product.in_bf16)
