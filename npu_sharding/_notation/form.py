"""What a user writes: a `Form`, and a per-rank `Body`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Body:
    """Per-rank code that takes the kernel's place when one of the dims in `split` is sharded.

    `run(part, ...)` gets a `Part` and the local arguments that it names. `all_reduces` declares
    its bytes: for each dim, the shape of each fp32 tensor that it all-reduces over that dim.
    """

    run: Callable[..., Any]
    _: KW_ONLY
    split: str
    all_reduces: Mapping[str, str | Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Form:
    """A pattern with its options, which mean what they mean in `spec`.

    A pattern function returns one when the options too depend on the call.
    """

    pattern: str
    _: KW_ONLY
    split: str = ""
    linear: str | Sequence[str] = ()
    sizes: Mapping[str, str] = field(default_factory=dict)
    where: Callable[..., Any] | None = None
    body: Body | None = None
    kernel: Callable[..., Any] | None = None
