import torch
import torch.nn.functional as F
from support.calls import leaf
from support.placing import S, assert_values, place, torch_before

from devtools.wire import Wire
from examples.transformer import Config, Transformer, parallelize


def test_fused_gate_and_up_projection_sends_only_its_input_and_output(mesh):
    model = Transformer(Config(vocabulary=8, hidden=8, inner=32, layers=1, heads=4, key_heads=4))
    mlp, x, seed = model.layers[0].mlp, leaf(2, 4, 8), torch.randn(2, 4, 8)
    gate, up = (F.linear(x, weight) for weight in mlp.gate_up)
    y = mlp.down_proj(F.silu(gate) * up)
    expected = y, *torch.autograd.grad(y, (x, *mlp.parameters()), seed)

    parallelize(model, mesh)
    x, seed = place(mesh, x, S(1)), place(mesh, seed, S(1))
    with Wire() as wire:
        y = mlp(x)
        grads = torch.autograd.grad(y, (x, *mlp.parameters()), seed)
    for actual, wanted in zip((y, *grads), expected, strict=True):
        assert_values(actual, wanted.detach())
    share = x.nbytes * (mesh.size() - 1) // mesh.size()
    if not torch_before("2.13"):  # older versions gather a sharded dim to flatten it
        assert wire.sent == [("all-gather", share), ("reduce-scatter", share)] * 2
