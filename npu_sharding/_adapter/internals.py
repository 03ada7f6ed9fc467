"""Every difference between the supported versions of torch, and the check that this is one."""

from __future__ import annotations

import importlib
from typing import Any

import torch

TESTED = "2.7.1, 2.9.1, 2.13.0 and 2.14.1"
_TENSOR = "torch.distributed.tensor"
_MISSING = object()


def _find(*paths: str, default: Any = _MISSING) -> Any:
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
            f"no {paths[0].replace(':', '.')}. Install one of torch {TESTED}."
        )
    return default


_DISPATCHER = f"{_TENSOR}:DTensor._op_dispatcher"
_PROPAGATOR = f"{_DISPATCHER}.sharding_propagator"
_FUNCOL = "torch.distributed._functional_collectives"

dispatcher = _find(_DISPATCHER)
propagator = _find(_PROPAGATOR)
_find(f"{_DISPATCHER}._custom_op_handlers")
_find(f"{_DISPATCHER}._allow_implicit_replication")

#: The propagator's tables, keyed by op. The last two came with single-dim strategies, after 2.9.
strategies = _find(f"{_PROPAGATOR}.op_strategy_funcs")
schema_infos = _find(f"{_PROPAGATOR}.op_to_schema_info")
rules = _find(f"{_PROPAGATOR}.op_to_rules")
single_dim_strategies = _find(f"{_PROPAGATOR}.op_single_dim_strategy_funcs", default={})
single_dim_infos = _find(f"{_PROPAGATOR}.op_to_schema_info_for_single_dim_strategy", default={})

DTensorSpec = _find(f"{_TENSOR}._dtensor_spec:DTensorSpec")
TensorMeta = _find(f"{_TENSOR}._dtensor_spec:TensorMeta")
StridedShard = _find(f"{_TENSOR}.placement_types:_StridedShard")
OpSpec = _find(f"{_TENSOR}._op_schema:OpSpec", f"{_TENSOR}._op_schema:PlacementStrategy")
OpStrategy = _find(f"{_TENSOR}._op_schema:OpStrategy")
TupleStrategy = _find(f"{_TENSOR}._op_schema:TupleStrategy")
RuntimeSchemaInfo = _find(f"{_TENSOR}._op_schema:RuntimeSchemaInfo")
redistribute_costs = _find(f"{_TENSOR}._ops.utils:generate_redistribute_costs")

all_gather = _find(f"{_FUNCOL}:all_gather_single", f"{_FUNCOL}:all_gather_tensor")
reduce_scatter = _find(f"{_FUNCOL}:reduce_scatter_single", f"{_FUNCOL}:reduce_scatter_tensor")
#: There, gloo's reduce-scatter sums, whichever reduction it is asked for.
GLOO_SCATTERS_ONLY_SUMS = torch.__version__ < "2.9"

default_store = _find("torch.distributed.distributed_c10d:_get_default_store")
set_group_timeout = _find(
    "torch.distributed:set_timeout", "torch.distributed.distributed_c10d:_set_pg_timeout"
)

#: None on the versions that lack them.
get_kernel = _find("torch.library:get_kernel", default=None)
observe_redistribution = _find(
    f"{_TENSOR}._utils:ExplicitRedistributionContext.observe_redistribution", default=None
)

#: The homes of torch's context parallelism, which keeps the handler table that it saw at import.
CONTEXT_PARALLEL = (
    f"{_TENSOR}.experimental._context_parallel._attention",
    f"{_TENSOR}.experimental._attention",
)

_clear_python_cache = _find(f"{_PROPAGATOR}.propagate_op_sharding.cache.cache_clear")
_clear_cpp_cache = _find("torch._C:_clear_DTensor_sharding_propagator_cache", default=lambda: None)


_FAKE = _find("torch._C:_TorchDispatchModeKey.FAKE")
_PYTHON_DISPATCHER = _find("torch._C:DispatchKey.PythonDispatcher")
_mode = _find("torch._C:_get_dispatch_mode")
_is_included = _find("torch._C:_dispatch_tls_is_dispatch_key_included")


def is_tracing() -> bool:
    return _mode(_FAKE) is not None or _is_included(_PYTHON_DISPATCHER)


def clear_propagator_caches() -> None:
    _clear_python_cache()
    _clear_cpp_cache()


def children(strategy: Any) -> Any:
    return strategy.children if hasattr(strategy, "children") else strategy.childs


def shard_order_style(spec: Any) -> tuple[bool, bool | None]:
    """Return whether a spec names its own order of cuts, and whether its strides stand for one."""
    order = getattr(spec, "shard_order", None)
    explicit = bool(order) and not DTensorSpec.is_default_device_order(order)
    return explicit, getattr(spec, "use_strided_shard_as_shard_order", None)
