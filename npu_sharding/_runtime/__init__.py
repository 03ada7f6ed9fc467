"""Run one rank's part of a plan on plain tensors. Nothing here knows DTensor.

`redistribution` moves a local tensor, and `local_call` then calls the kernel or the body, which
sees its rank through `part`. All of them communicate through the interfaces in `collectives`.
"""
