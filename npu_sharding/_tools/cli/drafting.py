"""The `draft` command: find the op that the user names, and make the sample calls for it."""

from __future__ import annotations

import argparse
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from ..prove.draft import Draft, draft
from ..prove.findings import caught
from ..prove.sample_call import seeded
from .parsing import normalize_width, parse_call
from .targets import TargetLoader, split_member

#: The start of a value that can only be a tensor: `4,6`, `4x6`, `torch.Size([6])` or `6:fp32`.
_TENSOR_START = re.compile(r"\d+[,xX*\u00d7]|torch\.Size|[\d,\[\]()]*:")
#: A value that may be a tensor's shape, or just ints: `6` or `[4,6]`.
_SHAPE_OR_INTS = re.compile(r"\d+|[\[(][\d,]+[\])]")
#: How many choices of tensors among such values are tried.
_MAX_GUESSES = 256


def draft_from_options(options: argparse.Namespace, loader: TargetLoader, device: str) -> Draft:
    """Draft a spec from the calls in `--samples`, and the one in the NAME=VALUE words."""
    op_source, _ = split_member(options.op)
    last_import = options.imports[-1] if options.imports else ""

    def find(text: str) -> object:
        source, name = split_member(text)
        source = source or op_source or last_import
        if not source:
            raise ShardingError(f"nothing says where '{text}' is. Write FILE.py:{text}.")
        return loader.member(source, name)

    def find_function(text: str) -> Callable[..., object]:
        member = find(text)
        if not callable(member):
            raise ShardingError(f"'{text}' is a {type(member).__name__}. Name a function.")
        return member

    op = find_function(options.op) if op_source else _op_named(options.op)
    samples: list[object] = []
    with seeded(-1):
        if options.samples:
            samples += _calls_from(options.samples, find(options.samples))
        if options.arguments:
            samples.append(_sample_from_words(op, options.arguments, device))
    if not samples:
        raise ShardingError("draft needs a call. Write NAME=VALUE for each argument, or --samples.")
    samples = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), samples)
    reference = options.reference and find_function(options.reference)
    return draft(op, *samples, reference=reference)


def _calls_from(name: str, member: object) -> list[object]:
    """Return the calls of what `--samples` names: a list, or a function that returns one."""
    calls = member() if callable(member) else member
    if not isinstance(calls, Iterable) or isinstance(calls, (str, dict, torch.Tensor)):
        raise ShardingError(
            f"'{name}' gives a {type(calls).__name__}. Name a list of calls, or a function that "
            "returns one."
        )
    return list(calls)


def _op_named(text: str) -> Callable[..., object]:
    """Look an op up in `torch.ops`. A name without a namespace is one of `npu`."""
    path = " ".join(split_names(text)).split(".")
    if len(path) == 1:
        path.insert(0, "npu")
    found: object = torch.ops
    for name in path:
        found = getattr(found, name, None)
    if not callable(found):
        raise ShardingError(f"there is no op '{text}'. Pass --import FILE, or write FILE.py:NAME.")
    return found


def _sample_from_words(op: object, words: Sequence[str], device: str) -> Arguments:
    """Make a call with random tensors from the NAME=VALUE words."""
    if inspect.isroutine(op) and not hasattr(op, ops.FUNCTION):  # a function without `sharded`
        return _sample_of_function(op, words, device)
    overload = ops.overload_of(op)
    signature = ops.signature_of(overload)
    if inspect.ismethod(op):  # leave out `self`: `draft` passes the method's object itself
        _, *parameters = signature.parameters.items()
        signature = replace(signature, parameters=dict(parameters))
    return _random_call(overload, signature, words)


def _sample_of_function(
    function: Callable[..., object], words: Sequence[str], device: str
) -> Arguments:
    """Make a call for a function that has no schema to say which arguments are tensors.

    An annotation says so, and so does the spelling `4,6` or `6:fp32`. But `6` and `[4,6]` may be
    shapes or ints. Of those, we take as few for tensors as let the function run.
    """
    signature = signature_of(function, "->")
    tensors = []
    ambiguous = []
    for word in words:
        name, _, text = normalize_width(word).replace(" ", "").partition("=")
        parameter = signature.parameters.get(name)
        if parameter is None or parameter.kind != "other":
            continue
        if _TENSOR_START.match(text):
            tensors.append(name)
        elif _SHAPE_OR_INTS.fullmatch(text) and parameter.default is None:
            ambiguous.append(name)

    def call_with(more_tensors: Sequence[str]) -> Arguments:
        parameters = dict(signature.parameters)
        for name in (*tensors, *more_tensors):
            parameters[name] = parameters[name]._replace(kind="tensor")
        guessed = replace(signature, parameters=parameters)
        return _random_call(ops.Function(function, guessed), guessed, words)

    if not ambiguous:
        return call_with(())
    for guess in islice(_subsets(ambiguous), _MAX_GUESSES):
        call = call_with(guess)
        if _runs_on_tensors(function, call, device):
            break
    else:
        call = call_with(ambiguous)
    for name in ambiguous:
        print(f"'{name}' is read as {_describe_value(name, call[name])}", file=sys.stderr)
    return call


def _subsets(names: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Yield every subset, the smaller ones first."""
    for size in range(len(names) + 1):
        yield from combinations(names, size)


def _runs_on_tensors(function: Callable[..., object], call: Arguments, device: str) -> bool:
    """Return whether the function takes this call without an error, and the call has a tensor."""
    with caught():
        function(**pytree.tree_map_only(torch.Tensor, lambda t: t.clone().to(device), call))
        return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(call))
    return False


def _describe_value(name: str, value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}."
    return f"the value {value}. For a tensor, add its dtype, as in {name}=6:fp32."


def _random_call(op: Any, signature: Signature, words: Sequence[str]) -> Arguments:
    # `parse_call` wants an entry, and the op has none yet. An empty pattern will do.
    entry = RegistryEntry(op, Spec(signature, Form("->")))
    infos, _ = parse_call(entry, words, mesh=(1,))
    return signature.map_tensors(_random_tensor, infos)


def _random_tensor(info: TensorInfo) -> torch.Tensor:
    if info.dtype.is_floating_point:
        return torch.randn(info.shape).to(info.dtype)
    return torch.randint(2, info.shape).to(info.dtype)  # 0 and 1 are valid as most indices
