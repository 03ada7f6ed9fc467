"""`combine` on an accelerator, where the host must not wait. The CPU is made to act as one."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.calls import leaf
from support.placing import assert_values
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from npu_sharding import ShardingError, moe
from npu_sharding.moe import _row_check

ROUTING = [0, 1, 2, 3]


@pytest.fixture(autouse=True)
def _as_on_a_device(monkeypatch):
    monkeypatch.setattr(_row_check, "_read_would_sync", lambda tensor: True)
    monkeypatch.setattr(_row_check, "_agreed_metadata", {})
    monkeypatch.setattr(_row_check, "_pending_checks", [])


def step(tokens, change=None, ids=ROUTING, probs=None, **meshes):
    rows, route = moe.dispatch(tokens, torch.tensor(ids), probs, num_experts=4, **meshes)
    return moe.combine(change(rows) if change else rows, route)


def ops_of(function):
    seen = set()

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            seen.add(func)
            return func(*args, **(kwargs or {}))

    with Ops():
        function()
    return {op.name() for op in seen if op.namespace == "aten"}


def training_step(make_mesh):
    grid = make_mesh(2, 2, names=("ep", "tp"))
    given, meshes = (leaf(4, 3), leaf(4)), {"mesh": grid["ep"], "tp_mesh": grid["tp"]}
    return lambda: step(given[0], probs=given[1], min_rows=9, **meshes).sum().backward()


def test_after_the_first_step_the_host_waits_once(make_mesh):
    run, calls = training_step(make_mesh), []

    class Calls(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **(kwargs or {}))

    run()
    with Calls():
        run()
    reading = "item", "tolist", "cpu", "numpy", "__bool__", "__int__"
    assert [name for name in calls if name in reading] == ["tolist"]
    waiting = "assert", "_local_scalar_dense", "nonzero", "bincount", "masked_select", "unique"
    assert [name for name in ops_of(run) if any(word in name for word in waiting)] == []


def test_torch_npu_has_a_kernel_for_every_op(make_mesh):
    """Any other op falls back to the CPU, for which the host waits."""
    pytest.importorskip("torch_npu._C")

    def has_kernel(name):
        keys = "PrivateUse1", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
        return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)

    assert not has_kernel("aten::_assert_async.msg")
    assert [name for name in ops_of(training_step(make_mesh)) if not has_kernel(name)] == []


def test_new_dtype_of_rows_on_all_ranks_is_agreed_on(mesh):
    tokens = torch.ones(4, 3)
    for dtype in (torch.float32, torch.float32, torch.bfloat16, torch.float32):
        y = step(tokens, lambda rows: rows.to(dtype), mesh=mesh)  # noqa: B023
        torch.testing.assert_close(y, tokens.to(dtype))


def test_rank_without_rows_follows_ranks_that_did_not_wait(mesh):
    tokens = torch.ones(4, 3)
    for ids in (ROUTING, [0, 0, 1, 1]):
        y = step(tokens, lambda rows: rows.half() if len(rows) else rows, ids, mesh=mesh)
        torch.testing.assert_close(y, tokens.half())


def test_selective_checkpointing_recomputes_the_first_step(mesh):
    tokens = leaf(4, 3)
    saving_none = partial(create_selective_checkpoint_contexts, [])
    checkpoint(
        step, tokens, torch.square, mesh=mesh, use_reentrant=False, context_fn=saving_none
    ).sum().backward()
    assert_values(tokens.grad, 2 * tokens.detach())


def test_fault_in_the_first_step_raises_at_once(mesh):
    with pytest.raises(ShardingError, match="float16 on rank 2"):
        step(torch.ones(4, 3), torch.Tensor.half if dist.get_rank() == 2 else None, mesh=mesh)


def a_row_short(rows):
    if isinstance(rows, DTensor):
        return DTensor.from_local(rows.to_local()[1:], rows.device_mesh, rows.placements)
    return rows[1:]


@pytest.mark.parametrize("has_tp", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (torch.Tensor.double, "float32 on rank 0 .*float64 on rank"),
        (lambda rows: rows[:, :2], "the width of 'rows'"),
        (a_row_short, "1 fewer than|See its error"),
        (torch.Tensor.flatten, "with 1 dims|See its error"),
    ],
    ids=["dtype", "width", "a row short", "1-D"],
)
def test_later_fault_gives_nan_and_the_next_dispatch_raises(make_mesh, change, message, has_tp):
    grid, is_odd, tokens = make_mesh(2, 2, names=("ep", "tp")), dist.get_rank() == 3, leaf(4, 3)
    meshes = {"mesh": grid["ep"], "tp_mesh": grid["tp"]} if has_tp else {"mesh": make_mesh()}
    step(tokens, **meshes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = step(tokens, change if is_odd else None, **meshes)
    assert any("next moe.dispatch raises" in str(w.message) for w in caught) == is_odd
    expected = tokens.detach().clone()
    expected[2 if has_tp else 3 :] = torch.nan  # the tokens of that rank's experts
    assert_values(y, expected, equal_nan=True)
    y.sum().backward()
    with pytest.raises(ShardingError, match=f"({message}).* an earlier call"):
        step(tokens, **meshes)
    assert_values(step(tokens, **meshes), tokens.detach())


def test_rows_of_a_dtype_that_was_agreed_on_before_are_a_fault_too(mesh):
    tokens, is_odd = torch.ones(4, 3), dist.get_rank() == 1
    step(tokens, torch.Tensor.half, mesh=mesh)
    step(tokens, mesh=mesh)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        step(tokens, torch.Tensor.half if is_odd else None, mesh=mesh)
    with pytest.raises(ShardingError, match="float16 on rank 1"):
        step(tokens, mesh=mesh)
