"""The `draft` command."""

from __future__ import annotations

import argparse
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..._adapter import ops
from ..._adapter.internals import pytree
from ..._adapter.record import OpRecord
from ..._errors import ShardingError, suggest
from ..._notation.form import Form
from ..._notation.signature import Arguments, TensorInfo
from ..._notation.spec import Spec
from ..._sharded import signature_of
from ..names import split_names
from ..prove.draft import draft
from ..prove.subject import seeded
from .typed_call import parse_call

EXAMPLE = "Example: my_ops.py:norm x=4,6,8:bf16 w=8:bf16 eps=1e-5 --reference norm_formula"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", help="FILE.py:NAME, MODULE:NAME, or NAMESPACE::OP")
    parser.add_argument(
        "arguments", nargs="*", metavar="NAME=VALUE", help="a random tensor is SHAPE:DTYPE"
    )
    beside = "in the op's file, or as FILE.py:NAME"
    parser.add_argument(
        "--samples", metavar="NAME", help=f"a function that returns calls, {beside}"
    )
    parser.add_argument("--reference", metavar="NAME", help=f"the op's formula, {beside}")
    parser.add_argument("--device", default="cpu", help="where to run the op")


def run_draft(
    load: Callable[[str], Any], usable: Callable[[str], str], options: argparse.Namespace
) -> tuple[int, str, Any]:
    device, loaded = usable(options.device), list(options.imports)
    home = options.op.rpartition(":")[0] if "::" not in options.op else ""

    def find(text: str) -> Any:
        source, _, name = text.rpartition(":")
        if not (source := source or home or next(reversed(options.imports), "")):
            raise ShardingError(f"nothing says where '{text}' is. Write FILE.py:{text}.")
        if source not in loaded:
            load(source)
            loaded.append(source)
        stem = Path(source).stem if source.endswith(".py") else source
        module = sys.modules.get(f"_{stem}" if source != stem else "") or sys.modules[stem]
        if not callable(found := getattr(module, name, None)):
            raise ShardingError(f"{source} has no function '{name}'. {suggest(name, vars(module))}")
        return found

    op = find(options.op) if home else _op_named(options.op)
    with seeded(-1):
        samples = list(find(options.samples)()) if options.samples else []
        samples += [_typed_sample(op, options.arguments)] if options.arguments else []
    if not samples:
        raise ShardingError("draft needs a call. Write NAME=VALUE for each argument, or --samples.")
    samples = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), samples)
    found = draft(op, *samples, reference=options.reference and find(options.reference))
    return 0, str(found), found.to_dict()


def _op_named(text: str) -> Any:
    names = " ".join(split_names(text)).split(".")
    found: Any = torch.ops
    for name in names if names[1:] else ["npu", *names]:
        if (found := getattr(found, name, None)) is None:
            raise ShardingError(
                f"there is no op '{text}'. Pass --import FILE, or write FILE.py:NAME."
            )
    return found


def _typed_sample(op: Any, words: Sequence[str]) -> Arguments:
    """Integers are 0 or 1, which suits most indices. A ',' or ':' marks a function's tensor."""
    if inspect.isroutine(op) and not hasattr(op, ops.FUNCTION):
        signature = signature_of(op, "->")
        shaped = [w.partition("=")[0] for w in words if re.search(r"=(\d+[,x:]|:)", w)]
        parameters = {
            name: replace(p, kind="tensor") if name in shaped and p.kind == "other" else p
            for name, p in signature.parameters.items()
        }
        op = ops.Function(op, replace(signature, parameters=parameters))
    signature = ops.signature_of(op := ops.overload_of(op))
    infos, _ = parse_call(OpRecord(op, Spec(signature, Form("->"))), words, (1,))

    def tensor(info: TensorInfo) -> torch.Tensor:
        is_float = info.dtype.is_floating_point
        return (torch.randn(info.shape) if is_float else torch.randint(2, info.shape)).to(
            info.dtype
        )

    return signature.map_tensors(tensor, infos)
