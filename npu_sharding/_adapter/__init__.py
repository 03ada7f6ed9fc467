"""Connect the engine to DTensor, autograd and the compiler. `internals` has torch's private names.

A call of an op: `registry` installs `handler` in DTensor. It finds a `prepared` call in the
`plan_cache` or makes one, and that runs the plan, with `dtensors` and `collectives`.

A call of a `sharded` function: `function_wrapper` passes it to `function_calls`, which takes it
across the `function_boundary` from DTensors to local tensors and back.

An op with `sequence=` also goes through `sequence`, above autograd, and `sequence_order`.
"""
