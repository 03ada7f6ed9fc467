"""Host time of a call that was seen before, for every built-in op, beside stock DTensor's.

    python -m benchmarks.seen_before [NAME ...]

Each op has two twins with its schema. One is under `register_sharding`. The other, the floor, has
a handler that only unwraps, calls and wraps. All three have one kernel, which returns ready
tensors, and one autograd kernel. That changes the process's kernels for good, so run it alone.

torch_npu's autograd kernels are in C++. The one that torch gives to an op without a derivative
stands for them. The bound for that column is the floor under an empty kernel above autograd: it
takes such a kernel to redistribute the inputs before they are saved.
"""

import logging
import statistics
import sys
import time
import warnings
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import register_sharding
from torch.utils._pytree import tree_leaves, tree_map_only

import npu_sharding
from benchmarks.tables import table
from devtools.fake_mesh import fake_mesh
from npu_sharding._adapter import autograd, dtensors, internals, ops, own_autograd, registry
from npu_sharding._adapter.planner import global_call
from npu_sharding._notation.rules import REPLICATE, rules_of
from npu_sharding._notation.signature import set_item
from npu_sharding._planning.chunks import local_shape
from npu_sharding._planning.plan import Plan
from npu_sharding._tools.prove.communication import alone
from npu_sharding._tools.prove.samples import samples_of

TARGETS = 1.0, 1.4
#: Each column's heading, and whether the targets apply to it.
SETTINGS = {
    "no gradient": True,
    "the same, if the twins have no autograd kernel": False,
    "recorded by our autograd kernel": True,
    "recorded by one in C++": True,
    "the bound for that": False,
}
RANKS = 2
_NAMESPACES = "npu", "stock", "floor", "with_spec", "bound"
_libraries = {name: torch.library.Library(name, "FRAGMENT") for name in _NAMESPACES}


class Call(NamedTuple):
    plan: Plan
    arguments: dict
    results: tuple  # a rank's, as plain tensors


def fitting_plan(entry, sample):
    """Return a plan that redistributes nothing and runs no body, and splits a dim if one can."""
    infos = entry.spec.infos(sample)
    count = len(entry.spec.signature.each_tensor(sample))
    rules = rules_of(global_call(entry, infos, (RANKS,), ((REPLICATE,),) * count).binding)
    for rule in sorted(rules, key=lambda rule: not rule.splits):
        call = global_call(entry, infos, (RANKS,), tuple((p,) for p in rule.inputs))
        plan = Plan(call, [rule])
        fits_kernel = rule.fused == entry.spec.communicates
        if fits_kernel and plan.why_invalid() is None and plan.only_calls_kernel:
            return plan
    raise AssertionError(f"no rule of {entry.op} fits its sample")


def placed(mesh, tensor, placements):
    shard = torch.zeros(local_shape(tensor.shape, placements, (RANKS,)), dtype=tensor.dtype)
    dtensor_spec = dtensors.make_dtensor_spec(mesh, placements, tensor.shape, tensor.dtype)
    return dtensors.wrap(shard, dtensor_spec)


def call_of(entry, mesh):
    signature = entry.spec.signature
    sample = signature.map_tensors(lambda x: x.detach().contiguous(), samples_of(entry)[0])
    plan = fitting_plan(entry, sample)
    arguments = dict(sample)
    if entry.spec.communicates:
        arguments["hcom"] = mesh.get_group().group_name
    for (name, index, tensor), placements in zip(
        signature.each_tensor(sample), plan.inputs, strict=True
    ):
        set_item(arguments, name, index, placed(mesh, tensor, placements))
    with alone():
        results = list(signature.as_tuple(entry.reference(**sample) if entry.reference else None))
    for slot, placements in zip(plan.call.expanded.outputs, plan.outputs, strict=True):

        def shard(tensor, slot=slot, placements=placements):
            is_placeholder = tensor.ndim < len(slot.dims) or tensor.shape == (0,)
            return tensor if is_placeholder else placed(mesh, tensor, placements).to_local()

        results[slot.key] = tree_map_only(torch.Tensor, shard, results[slot.key])
    return Call(plan, arguments, tuple(results))


def alias(value):
    if type(value) is list:
        return [item.detach() for item in value]
    return value.detach() if type(value) is torch.Tensor else value


def idle_kernel(signature, results, makes_aliases=False):
    """Autograd writes its node into a result, so under it each call must return new aliases."""
    ready = signature.as_result(results)
    positions = {name: position for position, name in enumerate(signature.parameters)}

    def kernel(*args, **kwargs):
        return signature.as_result([*map(alias, results)]) if makes_aliases else ready

    def in_place_kernel(*args, **kwargs):
        names = signature.returned_inputs.values()
        return signature.as_result(
            [kwargs[x] if x in kwargs else args[positions[x]] for x in names]
        )

    return in_place_kernel if signature.returned_inputs else kernel


def unwrapped(value):
    if type(value) is DTensor:
        return value._local_tensor
    return [unwrapped(item) for item in value] if type(value) is list else value


def wrapped(value, spec):
    if type(spec) is list:
        return [wrapped(*pair) for pair in zip(value, spec, strict=True)]
    if type(spec) is not internals.DTensorSpec:
        return value
    return DTensor.__new__(DTensor, value, spec, requires_grad=False)


def floor_handler(signature, results):
    """Return a handler that wraps each output as in `results`, and looks at nothing."""
    specs = [tree_map_only(DTensor, dtensors.dtensor_spec_of, y) for y in results]

    def handler(op, args, kwargs):
        keywords = kwargs and {name: unwrapped(value) for name, value in kwargs.items()}
        result = op._op(*map(unwrapped, args), **keywords)
        if signature.returned_inputs:
            named = signature.name_arguments(args, kwargs)
            return signature.as_result([named[x] for x in signature.returned_inputs.values()])
        return wrapped(result, specs[0]) if len(specs) == 1 else tuple(map(wrapped, result, specs))

    return handler


def replace_kernel(op, key, kernel):
    name = op.name().partition("::")[2]
    internals.python_kernels.discard(f"{op.namespace}/{name}/{key}")
    _libraries[op.namespace].impl(name, kernel, key)


def twin_of(op, namespace):
    _libraries[namespace].define(ops.schema_text(op).removeprefix("npu::"))
    packet, _, overload = op.name().removeprefix("npu::").partition(".")
    twin = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    replace_kernel(twin, "Meta", op)
    return twin


def three_ops(entry, call):
    """Give the op an idle kernel, and return it after its two twins."""
    signature = entry.spec.signature
    stock, floor = twin_of(entry.op, "stock"), twin_of(entry.op, "floor")
    for op in (stock, floor, entry.op):
        replace_kernel(op, "CPU", idle_kernel(signature, call.results))
    results = signature.as_tuple(entry.op(**call.arguments))
    internals.dispatcher._custom_op_handlers[floor] = floor_handler(signature, results)

    def placements(values):
        return [x.placements[0] if isinstance(x, DTensor) else None for x in tree_leaves(values)]

    inputs = [placement for placement in placements(call.arguments) if placement]
    register_sharding(stock)(lambda *_, **__: [(placements(results), inputs)])
    return stock, floor, entry.op


def seconds(op, args, kwargs, repeats=20):
    start = time.thread_time()
    for _ in range(repeats):
        op(*args, **kwargs)
    return (time.thread_time() - start) / repeats


def ratios(three, signature, arguments, turns=61):
    """Return our median ratios to stock and to the floor. The first is None if stock raises."""
    parameters = signature.parameters.values()
    args = [arguments[p.name] for p in parameters if p.required and not p.keyword_only]
    kwargs = {
        p.name: arguments[p.name]
        for p in list(parameters)[len(args) :]
        if p.required or isinstance(arguments[p.name], Tensor) or arguments[p.name] != p.default
    }
    stock, floor, ours = three
    try:
        seconds(stock, args, kwargs, 2)
    except Exception:  # `register_sharding` takes no list of tensors
        stock = None
    times = []
    for _ in range(turns):
        times.append([op and seconds(op, args, kwargs) for op in (stock, floor, ours)])
    to_stock = stock and statistics.median(ours / stock for stock, _, ours in times)
    return to_stock, statistics.median(ours / floor for _, floor, ours in times)


def twin_with_spec(entry):
    """Return a twin that is sharded as the op is, but lacks its autograd kernel."""
    twin = twin_of(entry.op, "with_spec")
    registry.register([(twin, replace(entry.spec, signature=ops.signature_of(twin)))])
    return twin


def twin_with_empty_kernel(entry, floor):
    """Return a twin like the floor, with a kernel above autograd that only passes the call on."""
    twin = twin_of(entry.op, "bound")

    def pass_on(*args, **kwargs):
        with internals.without_keys(internals.SUBCLASS_KEYS):
            return twin._op(*args, **kwargs)

    replace_kernel(twin, internals.SUBCLASS_KEY, pass_on)
    internals.dispatcher._custom_op_handlers[twin] = internals.dispatcher._custom_op_handlers[floor]
    return twin


def recorded_ratios(entry, call, three):
    """As `ratios`, if the first input requires a gradient. Return None if it never does."""
    signature = entry.spec.signature
    _, _, first = signature.each_tensor(call.arguments)[0]
    is_in_place = any(parameter.mutated for parameter in signature.parameters.values())
    is_backward = "grad" in signature.name or "backward" in signature.name
    has_float_result = tree_leaves(call.results)[0].dtype.itemsize > 1
    if is_in_place or is_backward or not (first.is_floating_point() and has_float_result):
        return None

    def set_recorded(is_recorded):
        first.requires_grad_(is_recorded)
        for op in (*three, entry.op):  # a spec's `kernel=` calls the op itself
            replace_kernel(op, "CPU", idle_kernel(signature, call.results, is_recorded))

    set_recorded(True)
    result = ratios(three, signature, call.arguments)
    set_recorded(False)
    return result


def measure(entry, call):
    """Return two ratios for each of `SETTINGS`, or None where the op is never recorded."""
    signature, three = entry.spec.signature, three_ops(entry, call)
    stock, floor, _ = three
    without_autograd = ratios(three, signature, call.arguments)
    in_cpp = recorded_ratios(entry, call, (stock, floor, twin_with_spec(entry)))
    bound = recorded_ratios(entry, call, (stock, floor, twin_with_empty_kernel(entry, floor)))

    outputs = [f"y{position}" for position in range(len(signature.returns))]
    for op in three:
        kernel = autograd.AutogradKernel(op, outputs, lambda grad_y0: {})
        replace_kernel(op, "AutogradCPU", kernel.run)
        own_autograd.note_registration(_libraries[op.namespace], op, "AutogradCPU", kernel)
    usual = ratios(three, signature, call.arguments)
    return usual, without_autograd, recorded_ratios(entry, call, three), in_cpp, bound


def as_text(pair, has_targets=False):
    if pair is None:
        return ""
    texts = []
    for ratio, target in zip(pair, TARGETS, strict=True):
        verdict = " MISSED" if has_targets and ratio and ratio > target else ""
        texts.append("raises" if ratio is None else f"{ratio:.2f}{verdict}")
    return ", ".join(texts)


def summarised(summary, pairs):
    """Leave out what was not measured, which may be all of a column if few ops are named."""
    columns = [list(filter(None, column)) for column in zip(*filter(None, pairs), strict=True)]
    return [summary(column) if column else None for column in columns] or None


def main(names):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced
    logging.disable(logging.ERROR)  # and logs each error of a twin, which the table shows
    if "torch_npu" in sys.modules:
        npu_sharding.stand_in()  # the wheel's Meta kernel of attention asks for the device
    entries = [e for op, e in registry.entries.items() if op.namespace == "npu" and samples_of(e)]
    entries = [e for e in entries if not names or any(name in e.op.name() for name in names)]
    with fake_mesh(RANKS) as mesh:
        calls = {entry: call_of(entry, mesh) for entry in entries}  # while the kernels are real
        measured = {entry.op.name(): measure(entry, call) for entry, call in calls.items()}
    rows = [[name, *map(as_text, pairs, SETTINGS.values())] for name, pairs in measured.items()]
    for summary in (min, statistics.median, max):
        row = [summary.__name__]
        for pairs in zip(*measured.values(), strict=True):
            row.append(as_text(summarised(summary, pairs)))
        rows.append(row)
    title = f"A call seen before, over stock's time and the floor's. The targets are {TARGETS}"
    table(title, ["op", *SETTINGS], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
