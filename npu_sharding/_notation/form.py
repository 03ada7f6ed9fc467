"""What a user writes: a `Form`, and a per-rank `Body`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

#: A function of a call's arguments, which it gets by name. Its result is read as true or false.
Condition = Callable[..., object]
#: A condition, or for some arguments the values that they must have.
When = Mapping[str, object] | Condition
#: A function that takes an op's arguments, and returns what the op does.
Kernel = Callable[..., Any]


class _Unset:
    """Marks an option that was left out, so that a case takes it from its spec.

    Each default below equals the empty value of its type. An empty value that the user passes is
    no `_Unset`, and so overrides the spec's.
    """


class _UnsetStr(_Unset, str):
    pass


class _UnsetTuple(_Unset, tuple[str, ...]):
    pass


class _UnsetDict(_Unset, dict[str, str]):
    pass


_UNSET_STR, _UNSET_TUPLE = _UnsetStr(), _UnsetTuple()


def is_set(option: object) -> bool:
    return option is not None and not isinstance(option, _Unset)


@dataclass(frozen=True)
class Body:
    """Per-rank code that takes the kernel's place when one of the dims in `split` is sharded.

    Attributes:
        run: the function. It gets a `Part`, and then the local arguments that it names.
        split: the dims that may be sharded through this body.
        all_reduces: for each dim, the shape of each fp32 tensor that it all-reduces over that
            dim. Without it, the bytes are measured by running the body on meta tensors.
        backward: the body of the op that `backward=` names.
        strided: whether it takes strided shards, which `Part.ranges` describes.
        empty: whether it takes empty shards.
        where: a condition that must hold for each rank. It gets that rank's `Part.ranges`, as a
            function, and then the global arguments that it names.
    """

    run: Kernel
    _: KW_ONLY
    split: str
    all_reduces: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    backward: Kernel | None = None
    strided: bool = False
    empty: bool = False
    where: Condition | None = None


@dataclass(frozen=True)
class Form:
    """One case of a spec: a pattern with its options, which mean what they mean in `spec`.

    An option that is left out, or None, is taken from the spec. An empty one is not.
    """

    pattern: str
    _: KW_ONLY
    split: str = _UNSET_STR
    linear: str | Sequence[str] = _UNSET_TUPLE
    sizes: Mapping[str, str] = field(default_factory=_UnsetDict)
    where: Condition | None = None
    body: Body | None = None
    kernel: Kernel | None = None
    when: When | None = None
    layouts: Mapping[str, Mapping[str, str]] | None = None
    plain: str | Mapping[str, Callable[..., Sequence[int]]] = _UNSET_STR
    sequence: str = _UNSET_STR
    empty: Kernel | None = None
