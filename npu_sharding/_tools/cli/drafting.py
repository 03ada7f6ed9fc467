"""The `draft` command."""

from __future__ import annotations

import argparse
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

import torch

from ..._adapter import ops
from ..._adapter.internals import pytree
from ..._adapter.registry_entry import RegistryEntry
from ..._errors import ShardingError
from ..._notation.form import Form
from ..._notation.signature import Arguments, Signature, TensorInfo
from ..._notation.spec import Spec
from ..._sharded import signature_of
from ..names import split_names
from ..prove.draft import draft
from ..prove.findings import caught
from ..prove.subject import seeded
from .targets import split_member
from .typed_call import normalize_width, parse_call

EXAMPLE = "Example: my_ops.py:norm x=4,6,8:bf16 w=8:bf16 eps=1e-5 --reference norm_formula"
_MAX_GUESSES = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", help="FILE.py:NAME, MODULE:NAME, or NAMESPACE::OP")
    parser.add_argument(
        "arguments", nargs="*", metavar="NAME=VALUE", help="a random tensor is SHAPE:DTYPE"
    )
    beside = "in the op's file, or as FILE.py:NAME"
    parser.add_argument(
        "--samples",
        metavar="NAME",
        help=f"a list of calls or a function that returns one, {beside}",
    )
    parser.add_argument("--reference", metavar="NAME", help=f"the op's formula, {beside}")
    parser.add_argument("--device", default="cpu", help="where to run the op")


def run_draft(usable: Callable[[str], str], options: argparse.Namespace) -> tuple[int, str, Any]:
    device, op_source = usable(options.device), split_member(options.op)[0]

    def find(text: str) -> Any:
        source, name = split_member(text)
        if not (source := source or op_source or next(reversed(options.imports), "")):
            raise ShardingError(f"nothing says where '{text}' is. Write FILE.py:{text}.")
        return options.loaded.member(source, name)

    def function(text: str) -> Any:
        if not callable(found := find(text)):
            raise ShardingError(f"'{text}' is a {type(found).__name__}. Name a function.")
        return found

    op = function(options.op) if op_source else _op_named(options.op)
    with seeded(-1):
        samples = _calls_from(options.samples, find(options.samples)) if options.samples else []
        samples += [_typed_sample(op, options.arguments, device)] if options.arguments else []
    if not samples:
        raise ShardingError("draft needs a call. Write NAME=VALUE for each argument, or --samples.")
    samples = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), samples)
    found = draft(op, *samples, reference=options.reference and function(options.reference))
    return 0, str(found), found.to_dict()


def _calls_from(name: str, source: Any) -> list[Any]:
    calls = source() if callable(source) else source
    if not isinstance(calls, Iterable) or isinstance(calls, (str, dict, torch.Tensor)):
        raise ShardingError(
            f"'{name}' gives a {type(calls).__name__}. Name a list of calls, or a function that "
            "returns one."
        )
    return list(calls)


def _op_named(text: str) -> Any:
    names = " ".join(split_names(text)).split(".")
    found: Any = torch.ops
    for name in names if names[1:] else ["npu", *names]:
        if (found := getattr(found, name, None)) is None:
            raise ShardingError(
                f"there is no op '{text}'. Pass --import FILE, or write FILE.py:NAME."
            )
    return found


def _typed_sample(op: Any, words: Sequence[str], device: str) -> Arguments:
    if inspect.isroutine(op) and not hasattr(op, ops.FUNCTION):
        return _sample_of_function(op, words, device)
    overload = ops.overload_of(op)
    signature = ops.signature_of(overload)
    if inspect.ismethod(op):  # `draft` adds the object that it is bound to
        signature = replace(signature, parameters=dict(list(signature.parameters.items())[1:]))
    return _random_call(overload, signature, words)


def _sample_of_function(function: Any, words: Sequence[str], device: str) -> Arguments:
    """Tell which arguments of a function without a schema are tensors.

    An annotation says so, and so does the spelling `4,6` or `6:fp32`. But `6` and `[4,6]` may be
    shapes or ints: of these, as few are tensors as let the function run.
    """
    signature = signature_of(function, "->")
    shaped, ambiguous = [], []
    for name, _, text in (normalize_width(word).replace(" ", "").partition("=") for word in words):
        parameter = signature.parameters.get(name)
        if parameter is None or parameter.kind != "other":
            continue
        if re.match(r"\d+[,xX*\u00d7]|torch\.Size|[\d,\[\]()]*:", text):
            shaped.append(name)
        elif re.fullmatch(r"\d+|[\[(][\d,]+[\])]", text) and parameter.default is None:
            ambiguous.append(name)

    def call_with(tensors: Sequence[str]) -> Arguments:
        parameters = {
            name: replace(p, kind="tensor") if name in (*shaped, *tensors) else p
            for name, p in signature.parameters.items()
        }
        typed = replace(signature, parameters=parameters)
        return _random_call(ops.Function(function, typed), typed, words)

    def runs(call: Arguments) -> bool:
        with caught():
            function(**pytree.tree_map_only(torch.Tensor, lambda t: t.clone().to(device), call))
            return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(call))
        return False

    readings = (c for count in range(len(ambiguous) + 1) for c in combinations(ambiguous, count))
    calls = map(call_with, islice(readings, _MAX_GUESSES) if ambiguous else ())
    call = next(filter(runs, calls), None) or call_with(ambiguous)
    for name in ambiguous:
        print(f"'{name}' is read as {_reading(name, call[name])}", file=sys.stderr)
    return call


def _reading(name: str, value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}."
    return f"the value {value}. For a tensor, add its dtype, as in {name}=6:fp32."


def _random_call(op: Any, signature: Signature, words: Sequence[str]) -> Arguments:
    """Integers are 0 or 1, which suits most indices."""
    infos, _ = parse_call(RegistryEntry(op, Spec(signature, Form("->"))), words, (1,))

    def tensor(info: TensorInfo) -> torch.Tensor:
        is_float = info.dtype.is_floating_point
        return (torch.randn(info.shape) if is_float else torch.randint(2, info.shape)).to(
            info.dtype
        )

    return signature.map_tensors(tensor, infos)
