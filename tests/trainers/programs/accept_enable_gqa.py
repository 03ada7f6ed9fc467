"""Mend a fault of torchtitan-npu 0.2.2.post2: its attention does not take `enable_gqa`.

torchtitan 0.2.2's Llama always passes that argument, so the `npu_fusion_attention` converter raises
a TypeError on any device. The fused op reads the number of key heads from the key's shape.
"""

from torchtitan_npu.converters.kernels.fusion_attention import NPUFusionAttention

original_forward = NPUFusionAttention.forward


def forward(self, q, k, v, *, scale=None, enable_gqa=False):
    return original_forward(self, q, k, v, scale=scale)


NPUFusionAttention.forward = forward
