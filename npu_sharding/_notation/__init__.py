"""The spec notation, from its text to the sharding rules of one call. No torch.distributed here.

1. `parser` turns a pattern's text into a `Pattern` (`pattern`).
2. `checked` checks a `Form` (`form`) against the op's `Signature` (`signature`).
3. `spec` and `cases` pick the form that covers a call. `validation` checks a whole spec.
4. `binding` gives each named dim its size in that call.
5. `rules` lists the placements that the call's tensors may have on one mesh dim.

`backward` and `backward_cases` derive a backward op's spec from its forward's, and `outputs` a
fake kernel.
"""

from typing import TYPE_CHECKING

from .._lazy import submodules

if TYPE_CHECKING:
    from . import backward_cases as backward_cases
    from . import binding as binding
    from . import cases as cases
    from . import checked as checked
    from . import outputs as outputs
    from . import parser as parser
    from . import pattern as pattern
    from . import validation as validation

__getattr__ = submodules(
    __name__,
    "backward_cases",
    "binding",
    "cases",
    "checked",
    "outputs",
    "parser",
    "pattern",
    "validation",
)
