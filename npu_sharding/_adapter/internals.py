"""Every private name of torch that we use, and every difference between its versions.

Each is looked up here at import, so a torch that lacks one fails at once and by name.
"""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .._errors import ShardingError

TESTED = ("2.7.1", "2.9.1", "2.10", "2.11", "2.12", "2.13.0", "2.14.1", "2.15", "2.16")
_TENSOR = "torch.distributed.tensor"
_MISSING = object()
_Kernel = TypeVar("_Kernel", bound=Callable[..., object])
#: For each op, the function that DTensor calls with the op, its args and its kwargs.
Handlers = dict["OpOverload", Callable[..., object] | None]


def find(*paths: str, default: object = _MISSING) -> Any:
    """Return the first of the names `module:attribute.attribute` that exists."""
    for path in paths:
        module, _, attributes = path.partition(":")
        try:
            found = importlib.import_module(module)
            for attribute in attributes.split("."):
                found = getattr(found, attribute)
        except (ImportError, AttributeError):
            continue
        return found
    if default is _MISSING:
        raise ImportError(
            f"npu_sharding does not recognise the internals of torch {torch.__version__}: it has "
            f"no {paths[0].replace(':', '.')}. Install one of torch {', '.join(TESTED)}."
        )
    return default


def warn_if_untested(version: str) -> None:
    """Warn unless the version is a tested one, or differs from one only in its patch number."""
    if version.split(".")[:2] not in [tested.split(".")[:2] for tested in TESTED]:
        warnings.warn(
            f"npu_sharding relies on DTensor's internals, and was not tested with torch {version}. "
            f"Use one of {', '.join(TESTED)}, or verify a run with debug.check_accuracy.",
            stacklevel=2,
        )


def _any_requires_grad(*args: object, **kwargs: object) -> bool:
    for value in (*args, *kwargs.values()):
        if isinstance(value, list):
            if _any_requires_grad(*value):
                return True
        elif getattr(value, "requires_grad", False):
            return True
    return False


warn_if_untested(torch.__version__)

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch.distributed.tensor._dtensor_spec import DTensorSpec as DTensorSpec
    from torch.distributed.tensor._dtensor_spec import TensorMeta as TensorMeta
    from torch.distributed.tensor._op_schema import OpSchema as OpSchema
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    DTensorSpec = find(f"{_TENSOR}._dtensor_spec:DTensorSpec")
    TensorMeta = find(f"{_TENSOR}._dtensor_spec:TensorMeta")
    OpSchema = find(f"{_TENSOR}._op_schema:OpSchema")
    OpOverload = find("torch._ops:OpOverload")
    TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode")
OpOverloadPacket = find("torch._ops:OpOverloadPacket")
FakeTensorMode = find("torch._subclasses:FakeTensorMode")
pytree = find("torch.utils:_pytree")
without_modes = find("torch.utils._python_dispatch:_disable_current_modes")
without_autocast = find("torch._C:_DisableAutocast")
parse_schema = find("torch._C:parse_schema")
parse_key = find("torch._C:_dispatch_key_parse")
has_kernel = find("torch._C:_dispatch_has_kernel_for_dispatch_key")
is_op_name = find("torch._C:_dispatch_has_kernel")

python_kernels = find("torch.library:_impls")

below_autograd = find("torch._C:_AutoDispatchBelowAutograd")
any_requires_grad = find("torch._C:_any_requires_grad", default=_any_requires_grad)
in_func_transform = find("torch._C:_are_functorch_transforms_active")
_is_forward_grad_enabled = find("torch._C:_is_fwd_grad_enabled")
increment_versions = find("torch._C:_increment_version")
is_any_autocast_enabled = find("torch._C:_is_any_autocast_enabled")
current_node = find("torch._C:_current_autograd_node")
next_node_number = find("torch.autograd:_get_sequence_nr")
#: The name of the Python function that is on the stack during a backward pass on this thread.
BACKWARD_FRAME = find("torch.autograd.graph:_engine_run_backward").__name__
#: `Function.apply`, less the checks that it makes in Python. Bind it with `__get__(None, cls)`.
bare_apply = vars(find("torch._C:_FunctionBase"))["apply"]

# These are only checked here. Their users read them directly, since a call would cost time.
find("torch.autograd.forward_ad:_current_level")
find("torch:Tensor._base")
find("torch:Tensor._version")
find(f"{_TENSOR}:DTensor._local_tensor")
find(f"{_TENSOR}:DTensor._spec")
for _name in ("_op", "_handle.redispatch_boxed", "_schema", "_overloadname"):
    find(f"torch:ops.aten.add.Tensor.{_name}")

_DISPATCHER = f"{_TENSOR}:DTensor._op_dispatcher"
_PROPAGATOR = f"{_DISPATCHER}.sharding_propagator"
_FUNCOL = "torch.distributed._functional_collectives"


def _new_by_keyword(
    cls: Any, local: torch.Tensor, dtensor_spec: DTensorSpec, requires_grad: bool
) -> Any:
    return cls.__new__(cls, local, dtensor_spec, requires_grad=requires_grad)


#: `DTensor.__new__`. Newer versions have it in C++, where a keyword takes a sixth of its time.
new_dtensor = find("torch:Tensor._dtensor__new__", default=_new_by_keyword)
dispatcher = find(_DISPATCHER)
propagator = find(_PROPAGATOR)
find(f"{_DISPATCHER}._custom_op_handlers")
find(f"{_DISPATCHER}._allow_implicit_replication")

#: The propagator's tables, keyed by op. The last two came with single-dim strategies, after 2.9.
strategies = find(f"{_PROPAGATOR}.op_strategy_funcs")
schema_infos = find(f"{_PROPAGATOR}.op_to_schema_info")
rules = find(f"{_PROPAGATOR}.op_to_rules")
single_dim_strategies = find(f"{_PROPAGATOR}.op_single_dim_strategy_funcs", default={})
single_dim_infos = find(f"{_PROPAGATOR}.op_to_schema_info_for_single_dim_strategy", default={})

#: The attribute of a `DTensorSpec` that says whether its strided shards stand for a shard order.
STRIDES_ARE_ORDER = "use_strided_shard_as_shard_order"
# After 2.9, `shard_order` can say in which order the mesh dims shard a tensor dim. The two
# conversions are required on those versions, and None on the others.
_IF_ORDERED = _MISSING if "shard_order" in DTensorSpec.__dataclass_fields__ else None
order_as_strides = find(
    f"{_TENSOR}._dtensor_spec:DTensorSpec._convert_shard_order_to_StridedShard", default=_IF_ORDERED
)
strides_as_order = find(
    f"{_TENSOR}._dtensor_spec:DTensorSpec._maybe_convert_StridedShard_to_shard_order",
    default=_IF_ORDERED,
)
StridedShard = find(f"{_TENSOR}.placement_types:_StridedShard")
OpSpec = find(f"{_TENSOR}._op_schema:OpSpec", f"{_TENSOR}._op_schema:PlacementStrategy")
OpStrategy = find(f"{_TENSOR}._op_schema:OpStrategy")
TupleStrategy = find(f"{_TENSOR}._op_schema:TupleStrategy")
RuntimeSchemaInfo = find(f"{_TENSOR}._op_schema:RuntimeSchemaInfo")
redistribute_costs = find(f"{_TENSOR}._ops.utils:generate_redistribute_costs")

AsyncTensor = find(f"{_FUNCOL}:AsyncCollectiveTensor")
all_reduce = find(f"{_FUNCOL}:all_reduce")
all_to_all = find(f"{_FUNCOL}:all_to_all_single")
all_gather = find(f"{_FUNCOL}:all_gather_single", f"{_FUNCOL}:all_gather_tensor")
reduce_scatter = find(f"{_FUNCOL}:reduce_scatter_single", f"{_FUNCOL}:reduce_scatter_tensor")
#: Before 2.9, gloo's reduce-scatter sums, whichever reduction it is asked for.
GLOO_SCATTERS_ONLY_SUMS = torch.__version__ < "2.9"
#: Before 2.12, `select`, `unbind` and reductions misplace a strided shard, or lose its strides.
MISPLACES_STRIDED_SHARDS = torch.__version__ < "2.12"

default_store = find("torch.distributed.distributed_c10d:_get_default_store")
set_group_timeout = find(
    "torch.distributed:set_timeout", "torch.distributed.distributed_c10d:_set_pg_timeout"
)

#: None on the versions that lack them.
get_kernel = find("torch.library:get_kernel", default=None)
observe_redistribution = find(
    f"{_TENSOR}._utils:ExplicitRedistributionContext.observe_redistribution", default=None
)

#: The module of torch's context parallelism, in newer and in older versions. It copies DTensor's
#: handler table at import, and restores that copy when it is turned off.
_CONTEXT_PARALLEL = (
    f"{_TENSOR}.experimental._context_parallel._attention",
    f"{_TENSOR}.experimental._attention",
)
RING_MODULE = "torch_npu.distributed.tensor.experimental._context_parallel._npu_attention"

# Newer versions have no `dispatch` in Python. Their C++ one calls back for the two steps below.
_dispatch = find(f"{_DISPATCHER}.__class__.dispatch", default=None)
if _dispatch is None:
    _run_locally = find(f"{_DISPATCHER}.__class__._dispatch_get_local_results_slow_path")
    _finish = find(f"{_DISPATCHER}.__class__._dispatch_fast_path_python_tail")

_clear_python_cache = find(f"{_PROPAGATOR}.propagate_op_sharding.cache.cache_clear")
_clear_cpp_cache = find("torch._C:_clear_DTensor_sharding_propagator_cache", default=lambda: None)


_FAKE = find("torch._C:_TorchDispatchModeKey.FAKE")
_PYTHON_DISPATCHER = find("torch._C:DispatchKey.PythonDispatcher")
_forward_ad = find("torch.autograd:forward_ad")
count_modes = find("torch._C:_len_torch_dispatch_stack")
_mode = find("torch._C:_get_dispatch_mode")
_is_included = find("torch._C:_dispatch_tls_is_dispatch_key_included")


_custom_kernels = find("torch._library.simple_registry:singleton")


def register_fake(op: OpOverload, kernel: Callable[..., object], library: object) -> None:
    """`torch.library.register_fake`, less its slow search of the source for the caller's line."""
    register = _custom_kernels.find(op.name()).fake_impl.register
    takes_library = "lib" in register.__code__.co_varnames[: register.__code__.co_argcount]
    register(kernel, "npu_sharding", *([library] if takes_library else []))


_make_autograd_kernel = find("torch._library.autograd:make_autograd_impl")
_AutogradInfo = find("torch._library.autograd:Info")


def register_autograd(
    op: OpOverload,
    backward: Callable[..., object],
    setup_context: Callable[..., None] | None,
    library: torch.library.Library,
) -> None:
    """`torch.library.register_autograd`, less its checks. The first call builds its classes."""

    @cache
    def torchs_kernel() -> Callable[..., object]:
        return _make_autograd_kernel(op, _AutogradInfo(backward, setup_context))

    @never_compiled
    def kernel(keys: torch.DispatchKeySet, /, *args: object, **kwargs: object) -> object:
        return torchs_kernel()(keys, *args, **kwargs)

    library.impl(op, kernel, "Autograd", with_keyset=True)


_will_execute = find("torch._C:_will_engine_execute_node")
#: Whether the running backward pass has `retain_graph=True`, so that another may follow.
retains_graph = find("torch._C._autograd:_get_current_graph_task_keep_graph")


def wanted_gradients(ctx: Any) -> list[bool]:
    """For each tensor that a Function got, whether this backward pass asks for its gradient.

    `ctx.needs_input_grad` tells only whether any pass could.
    """
    wanted = []
    for node, _ in ctx.next_functions:
        try:
            wanted.append(node is not None and _will_execute(node))
        except RuntimeError:  # it raises for a leaf that `autograd.grad` asks for, and no other
            wanted.append(True)
    return wanted


def wait(tensor: torch.Tensor) -> torch.Tensor:
    """Return the result of a collective, once it is there."""
    return tensor.wait() if isinstance(tensor, AsyncTensor) else tensor


def is_in_function_forward() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, which turns forward mode off."""
    return not _is_forward_grad_enabled()


def is_tracing() -> bool:
    """Whether tensors may be fake and sizes symbolic, as under torch.compile."""
    return _mode(_FAKE) is not None or _is_included(_PYTHON_DISPATCHER)


def records_nothing() -> bool:
    """Whether autograd, in either mode, and every dispatch mode would let an op pass unseen."""
    return not (torch.is_grad_enabled() or _forward_ad._current_level >= 0 or count_modes())


def handler_tables() -> list[Handlers]:
    """Return the table in use, then those that context parallelism will put back."""
    kept = [getattr(sys.modules.get(m), "existing_custom_ops", None) for m in _CONTEXT_PARALLEL]
    return [dispatcher._custom_op_handlers, *(table for table in kept if table is not None)]


def handlers_replaced_by_ring_attention() -> Handlers:
    """Return the handlers that torch_npu's ring attention has replaced, and will put back."""
    return getattr(sys.modules.get(RING_MODULE), "_cp_prev_handlers", {})


def dispatcher_for(
    op: OpOverload,
    strategy: object,
    schema_info: object,
    single_dim_strategy: object,
    single_dim_info: object,
) -> object:
    """Return a new DTensor dispatcher that has this rule for the op, and no handlers.

    To run another rule through it changes no global table, and so affects no other thread.
    """
    private = type(dispatcher)()
    private._custom_op_handlers = {}
    tables = {
        "op_strategy_funcs": strategy,
        "op_to_schema_info": schema_info,
        "op_single_dim_strategy_funcs": single_dim_strategy,
        "op_to_schema_info_for_single_dim_strategy": single_dim_info,
        "op_to_rules": rules.get(op),
    }
    for table, value in tables.items():
        if value is not None:
            getattr(private.sharding_propagator, table)[op] = value
    return private


def dispatch(
    private: Any, op: OpOverload, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> object:
    """Run an op as DTensor does when it has no handler, on what `dispatcher_for` returned."""
    if _dispatch:
        private._allow_implicit_replication = dispatcher._allow_implicit_replication
        return _dispatch(private, op, args, kwargs)
    info = private.unwrap_to_op_info(op, args, kwargs)
    private.sharding_propagator.propagate(info)
    local = _run_locally(private, op, args, info)
    sharding, mesh = info.output_sharding, info.compute_mesh
    is_inplace, has_out = info.schema.is_inplace_op(), info.schema.is_out_variant_op()
    if not (is_inplace or has_out):
        return private.wrap(local, sharding.output_spec)
    is_in_mesh = mesh.get_coordinate() is not None
    return _finish(
        private, op, args, kwargs, mesh, sharding, local, is_in_mesh, is_inplace, has_out
    )


def simulates_ranks(local: torch.Tensor) -> bool:
    """Whether this is a tensor of `LocalTensorMode`, which holds the shards of all ranks."""
    module = sys.modules.get("torch.distributed._local_tensor")
    return module is not None and isinstance(local, module.LocalTensor)


def clear_propagator_caches() -> None:
    _clear_python_cache()
    _clear_cpp_cache()


def around_propagation(wrapper: Callable[[Callable[[], object], OpOverload], object]) -> None:
    """Run DTensor's search for an op's placements as `wrapper(search, op)`.

    The search has two entries. The cached one was bound to the method before this replaces it.
    """
    method, cached = (
        type(propagator).propagate_op_sharding_non_cached,
        propagator.propagate_op_sharding,
    )

    def wrapped_method(self: object, schema: OpSchema) -> object:
        return wrapper(lambda: method(self, schema), schema.op)

    class WrappedCache:
        def __call__(self, schema: OpSchema) -> object:
            return wrapper(lambda: cached(schema), schema.op)

        def __getattr__(self, name: str) -> object:
            return getattr(cached, name)

    type(propagator).propagate_op_sharding_non_cached = wrapped_method
    propagator.propagate_op_sharding = WrappedCache()


def after_first_lookup(callback: Callable[[OpOverload], None]) -> None:
    """Pass each overload to `callback` when it is first looked up. Its packet then caches it."""
    look_up = OpOverloadPacket.__getattr__

    def look_up_and_tell(packet: object, name: str) -> object:
        found = look_up(packet, name)
        if isinstance(found, OpOverload):
            callback(found)
        return found

    OpOverloadPacket.__getattr__ = look_up_and_tell


def children(strategy: object) -> list[object]:
    """Return the strategies in a `TupleStrategy`. Older versions call them `childs`."""
    return getattr(strategy, "children" if hasattr(strategy, "children") else "childs")


def has_own_shard_order(dtensor_spec: DTensorSpec) -> bool:
    """Whether a spec has a `shard_order` that its placements do not tell."""
    order = getattr(dtensor_spec, "shard_order", None)
    if not order or DTensorSpec.is_default_device_order(order):
        return False
    if getattr(dtensor_spec, STRIDES_ARE_ORDER, None) is None:
        # torch 2.10 keeps strided shards, and also fills in the order that they stand for.
        return order != strides_as_order(dtensor_spec.placements, dtensor_spec.mesh)
    return True


_C10D = "torch.distributed.distributed_c10d"
_world = find(f"{_C10D}:_world")
_name_of_new_group = find(f"{_C10D}:_process_group_name")


def process_groups() -> list[torch.distributed.ProcessGroup]:
    """Return the groups that this rank is in."""
    return list(_world.pg_names)


@contextmanager
def naming_new_group(name: str) -> Iterator[None]:
    """Have `new_group` use this name, and leave torch's count of groups as it is."""
    module = sys.modules[_C10D]
    vars(module)["_process_group_name"] = lambda *args, **kwargs: name
    try:
        yield
    finally:
        vars(module)["_process_group_name"] = _name_of_new_group


def npu_backend(group: torch.distributed.ProcessGroup) -> Any:
    """Return the group's backend for NPU tensors; None if it has none."""
    devices = [device for device in group._device_types if device.type == "npu"]
    return group._get_backend(devices[0]) if devices else None


def compiler_names() -> tuple[Any, Any]:
    """Return `maybe_mark_dynamic` and `TracingContext`. The compiler takes seconds to import, so
    these are looked up when the module that needs them is imported."""
    return find("torch._dynamo:maybe_mark_dynamic"), find("torch._guards:TracingContext")


_EVAL_FRAME = "torch._C:_dynamo.eval_frame"
_set_frame_strategy = find(f"{_EVAL_FRAME}.set_code_exec_strategy")
_SKIP = find(f"{_EVAL_FRAME}._FrameAction.SKIP")
_SKIP_WITH_CALLEES = find(f"{_EVAL_FRAME}._FrameExecStrategy")(_SKIP, _SKIP)


def never_compiled(kernel: _Kernel) -> _Kernel:
    """Hide a kernel, and all that it calls, from torch.compile.

    After a graph break ops run eagerly, and the compiler traces each Python frame that then starts.
    Unlike `torch.compiler.disable`, this adds nothing to a call and does not import the compiler.
    """
    _set_frame_strategy(kernel.__code__, _SKIP_WITH_CALLEES)
    return kernel


def dynamo_in_progress() -> SimpleNamespace | None:
    """Return what it takes to add a guard; None unless Dynamo is tracing on this thread."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    if module is None:
        return None
    translator = getattr(find(f"{module.__name__}:tls"), "current_tx", None)
    if translator is None or translator.output.should_exit:  # the trace has ended
        return None
    return SimpleNamespace(
        translator=translator,
        AttrSource=find("torch._dynamo.source:AttrSource"),
        GetItemSource=find("torch._dynamo.source:GetItemSource"),
        GuardBuilder=find("torch._dynamo.guards:GuardBuilder"),
        install_guard=find("torch._dynamo.guards:install_guard"),
    )


#: These tell the compiler a fact about a count that was read from a tensor.
assume = find("torch:_check")
assume_size = (
    find("torch:_check_is_size") if torch.__version__ < "2.10" else lambda n: assume(n >= 0)
)


#: The one dispatch key above autograd that tensor subclasses have, and plain tensors lack.
SUBCLASS_KEY = "PythonTLSSnapshot"
#: Before 2.13, `__torch_dispatch__` fails unless torch's own kernel for that key has run.
NEEDS_SUBCLASS_KERNEL = torch.__version__ < "2.13"
_Key, _KeySet = torch.DispatchKey, torch.DispatchKeySet
_keys_below = find("torch._C:_dispatch_keyset_full_after")
without_keys = find("torch._C:_ExcludeDispatchKeyGuard")
SUBCLASS_KEYS = _KeySet(getattr(_Key, SUBCLASS_KEY))
BELOW_SUBCLASS_KEYS = _keys_below(getattr(_Key, SUBCLASS_KEY))
#: What torch turns off within `__torch_dispatch__`, but for the key that a local tensor of a
#: subclass needs.
ABOVE_PYTHON_KEYS = BELOW_SUBCLASS_KEYS - _keys_below(_Key.Python) - _KeySet(_Key.Python)
_AUTOGRAD_KEYS = _KeySet(_Key.AutogradFunctionality) | _KeySet(_Key.ADInplaceOrView)
_SDPA = find("torch:ops.aten._scaled_dot_product_flash_attention.default")


def keys_below_dtensor(keys: torch.DispatchKeySet) -> torch.DispatchKeySet | None:
    """Return the keys that are left after a subclass's; None if more than autograd comes first."""
    if (keys - SUBCLASS_KEYS - _AUTOGRAD_KEYS).highestPriorityTypeId() != _Key.Python:
        return None
    return keys & _keys_below(_Key.Python)


def next_key(keys: torch.DispatchKeySet) -> str:
    """Return the key of the kernel that comes after the one for tensor subclasses."""
    return (keys & BELOW_SUBCLASS_KEYS).highestPriorityTypeId().name


def goes_to_autocast(keys: torch.DispatchKeySet) -> bool:
    """Whether the next kernel is the op's own for autocast, which casts and calls the op again."""
    return next_key(keys).startswith("Autocast")


def ring_attention_handlers() -> Handlers:
    """Return the handler for each op that torch_npu's ring attention takes while it is on."""
    module = sys.modules.get(RING_MODULE)
    return {} if module is None else getattr(module, "_npu_custom_ops", {})


def ring_attention_strategy() -> object:
    return getattr(sys.modules.get(RING_MODULE), "_scaled_dot_product_attention_cp_strategy", None)


def ring_attention_is_on() -> bool:
    """Whether context parallelism is on in torch_npu's version, which replaces torch's."""
    for op, handler in ring_attention_handlers().items():
        if dispatcher._custom_op_handlers.get(op) is handler:
            return True
    return False


def balances_context() -> bool:
    """Whether torch's context parallelism is on, with its head-tail balancer.

    `enable_load_balance` alone says nothing, since it is True by default.
    """
    if not (_SDPA in dispatcher._custom_op_handlers or ring_attention_is_on()):
        return False
    modules = [sys.modules[name] for name in _CONTEXT_PARALLEL if name in sys.modules]
    if not modules:
        return False  # the handler is not that of torch's context parallelism
    for module in modules:
        options = getattr(module, "_cp_options", None)
        if options is not None and hasattr(options, "enable_load_balance"):
            return bool(options.enable_load_balance)
    raise ShardingError(
        f"torch's context parallelism is on, but torch {torch.__version__} has no "
        "_cp_options.enable_load_balance to tell whether it reorders the sequence. Install one "
        f"of torch {', '.join(TESTED)}."
    )


def overload_for(func: Any, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Any:
    """Return the overload of a packet that takes this call; anything else as it is."""
    if not isinstance(func, OpOverloadPacket):
        return func
    names = func.overloads()
    if len(names) > 1:
        try:
            names = [torch._C._jit_resolve_packet(func._qualified_op_name, *args, **kwargs)]
        except RuntimeError:  # none does, which the call itself will report
            return func
    return getattr(func, names[0])


_explicit = find(f"{_TENSOR}._utils:ExplicitRedistributionContext._local", default=None)


def is_probe(mesh: object) -> bool:
    """Whether a call only asks which placements an op keeps, as those of `spmd_types` do.

    Such a call forbids redistribution, on a mesh that has no process groups.
    """
    return not getattr(mesh, "_dim_group_names", None) and bool(getattr(_explicit, "_active", None))
