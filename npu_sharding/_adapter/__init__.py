"""Connect the engine to DTensor, autograd and the compiler. `internals` has torch's private names.

A call of an op: `registry` installs `above_autograd` in the dispatcher, and `handler` in DTensor.
The handler finds a `prepared` call in the `plan_cache` or makes one, and that runs the plan, with
`dtensors` and `collectives`. A plan that only calls the kernel runs as a `direct_call`.

A call of a `sharded` function: `function_wrapper` passes it to `function_calls`, which takes it
across the `function_boundary` from DTensors to local tensors and back.

Under autograd, an op's inputs are redistributed before they are saved: by `saved_inputs`, or for
an op with `sequence=` by `sequence` and `sequence_order`. A direct call skips the dispatcher if
`own_autograd` finds that the op's autograd kernel is ours.
"""

from typing import TYPE_CHECKING

from .._lazy import submodules

if TYPE_CHECKING:
    from . import above_autograd as above_autograd
    from . import function_wrapper as function_wrapper
    from . import handler as handler
    from . import strategy as strategy

__getattr__ = submodules(__name__, "above_autograd", "function_wrapper", "handler", "strategy")
