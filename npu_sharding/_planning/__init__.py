"""Choose a plan for a call: one rule for each mesh dim. Nothing here touches a real tensor.

`call` describes a call, `search` tries plans for it, and `plan` says what one costs and whether it
is valid. `redistribution` finds the collectives between two placements, and `chunks` the part of a
tensor that a rank holds. `context` adds what an op with `sequence=` needs.
"""

from typing import TYPE_CHECKING

from .._lazy import submodules

if TYPE_CHECKING:
    from . import neighbours as neighbours
    from . import redistribution as redistribution

__getattr__ = submodules(__name__, "neighbours", "redistribution")
