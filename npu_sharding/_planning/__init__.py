"""Choose a plan for a call: one rule for each mesh dim. Nothing here touches a real tensor.

`call` describes a call, `search` tries plans for it, and `plan` says what one costs and whether it
is valid. `redistribution` finds the collectives between two placements, and `chunks` the part of a
tensor that a rank holds. `context` adds what an op with `sequence=` needs.
"""
