"""The private names of torch that the device uses. The engine has a list of its own."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ..._adapter.internals import find
from ..._adapter.internals import never_compiled as never_compiled

set_up_backend = find("torch.utils.backend_registration:_setup_privateuseone_for_python_backend")
name_backend = find("torch.utils:rename_privateuse1_backend")
device_constructors = find("torch.utils._device:_device_constructors")
DeviceGuard = find("torch._C:_acc.DeviceGuard")
DEVICE_TYPE = find("torch._C._autograd:DeviceType.PrivateUse1")

to_dlpack = find("torch._C:_to_dlpack")
from_dlpack = find("torch._C:_from_dlpack")
#: Inductor's generated code allocates with this. It takes a quarter of the time of the op.
empty_strided_on_cpu = find("torch._C:_dynamo.guards._empty_strided_cpu")
is_deterministic = find("torch._C:_get_deterministic_algorithms")
swap_memory = find("torch:UntypedStorage._swap_data_ptr_")
set_conj = find("torch._C:_set_conj")
set_neg = find("torch._C:_set_neg")
increment_versions = find("torch._C:_increment_version")

DispatchKey = find("torch._C:DispatchKey")
DispatchKeySet = find("torch._C:DispatchKeySet")
CPU_KEYS = DispatchKeySet(DispatchKey.CPU)
without_keys = find("torch._C:_ExcludeDispatchKeyGuard")
all_op_names = find("torch._C:_dispatch_get_all_op_names")
takes_numbers_as_tensors = find("torch._C:_should_allow_numbers_as_tensors")
is_any_autocast_enabled = find("torch._C:_is_any_autocast_enabled")

_keys_of = find("torch._C:_dispatch_keys")

Generator = find("torch._C:Generator")
BackendOptions = find("torch._C._distributed_c10d:Backend.Options")
AllreduceOptions = find("torch._C._distributed_c10d:AllreduceOptions")
REDUCE_OPS = find("torch.distributed:ReduceOp.RedOpType.__members__")
process_groups = find("torch.distributed.distributed_c10d:_world")


def has_python_dispatch(tensor: Tensor) -> bool:
    """Whether the tensor is of a subclass with `__torch_dispatch__`, such as DTensor."""
    return _keys_of(tensor).has(DispatchKey.Python)


def aot_eager() -> Callable[..., object]:
    """The compiler takes seconds to import, so this is looked up when it is needed."""
    return find("torch._dynamo:lookup_backend")("aot_eager")
