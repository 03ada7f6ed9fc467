"""The commands, and their arguments."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import re
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ... import __version__
from ..._adapter import registry
from ..._adapter.hooks import plan_for
from ..._adapter.internals import pytree
from ..._errors import ShardingError, SpecError
from ..._stand_in import CHIPS, reason_to_skip, strict_wrappers, wrapped_kernels
from ..explain import describe
from ..prove.samples import check_samples
from ..watch.replay import replay
from ..watch.replay_file import ReplayError
from .drafting import EXAMPLE, add_arguments, run_draft
from .listing import format_records, record_of
from .targets import TargetLoader, UsageError
from .typed_call import parse_call, parse_mesh

Outcome = tuple[int, str, Any]  # the exit code, the text, and the same as data


def _chip_name(text: str) -> str:
    """Take a chip's name in any case, and the names that `npu-smi` and the data sheets give it."""
    name = re.sub(r"^(ASCEND|ATLAS)|[\s_-]", "", text.strip().upper())
    models = {"A2": r"910B\d?C?", "A3": r"910C|91093\d*", "950": r"950\w*|91095\d*"}
    return next((chip for chip, model in models.items() if re.fullmatch(model, name)), name)


def _usable_device(device: str) -> str:
    device = device.strip().lower()
    try:
        torch.zeros(1, device=device).cpu()
    except Exception as error:  # each back end raises its own kind
        reason = str(error).strip().splitlines()[0]
        raise UsageError(f"the device '{device}' cannot be used here: {reason}") from error
    return device


def _list(options: argparse.Namespace) -> Outcome:
    records = [record_of(entry) for entry in registry.entries.values()]
    return 0, format_records(records), records


def _explain(options: argparse.Namespace) -> Outcome:
    entries = options.loaded.ops(options.op)
    entry = min(entries, key=lambda e: len(e.spec.signature.name))
    mesh = parse_mesh(options.mesh)
    arguments, placements = parse_call(entry, options.arguments, mesh)
    try:
        call = entry.call(arguments, mesh, placements)
        explanation = describe(entry, mesh, plan_for(call) if call else None)
    except (TypeError, AttributeError, LookupError, ArithmeticError) as error:
        signature = entry.spec.signature
        shapes = ", ".join(
            f"'{n}' is {list(t.shape)}" for n, _, t in signature.each_tensor(arguments)
        )
        raise UsageError(
            f"{signature.name} takes no such call ({error}): {shapes}. See its pattern with `list`."
        ) from error
    return 0, str(explanation), explanation.to_dict()


def _check(options: argparse.Namespace) -> Outcome:
    device = _usable_device(options.device)
    entries = list(
        dict.fromkeys(
            e for target in options.targets or ["all"] for e in options.loaded.specs(target)
        )
    )
    reports, skip = [], partial(reason_to_skip, options.chip, device)
    for number, entry in enumerate(entries, 1):
        print(f"[{number}/{len(entries)}] {entry.spec.signature.name}", file=sys.stderr, flush=True)
        with wrapped_kernels(strict_wrappers(options.chip) if options.chip else {}):
            reports.append(check_samples(entry, device, skip))
    passed = sum(report.ok for report in reports)
    ok = 0 < passed == len(reports)
    on = f"{device}, as strict as Ascend {options.chip}" if options.chip else device
    text = "\n".join([*map(str, reports), f"{passed} of {len(reports)} specs hold on {on}."])
    return (
        int(not ok),
        text,
        {"ok": ok, "device": device, "reports": [r.to_dict() for r in reports]},
    )


def _replay(options: argparse.Namespace) -> Outcome:
    found = replay(options.file.expanduser(), _usable_device(options.device), max(options.top, 0))
    return int(bool(found.cause)), str(found), found.to_dict()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="npu-sharding",
        description="List, explain and prove the sharding rules of fused ops, in one process.",
        epilog="Exit codes: 0 for success, 1 for a fault found, 2 for bad input.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--json", action="store_true", help="print JSON")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str, epilog: str = "") -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, epilog=epilog)
        sub.set_defaults(run=run)
        sub.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
        )
        sub.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="FILE",
            help="first import a file or module that holds your own specs",
        )
        return sub

    command("list", _list, "show the ops, their specs, and whose kernel and rule are in force")
    example = "Example: npu_rms_norm input=8,4096,8192:bf16:S0,P gamma=8192:bf16 --mesh 8x128"
    sub = command("explain", _explain, "show the plan for a call, on a mesh of any size", example)
    sub.add_argument("op", help="an op's name, FILE.py:NAME or MODULE:NAME")
    sub.add_argument(
        "arguments",
        nargs="+",
        metavar="NAME=VALUE",
        help="a tensor is SHAPE[:DTYPE][:PLACEMENTS]; fp32 and replicated unless given",
    )
    sub.add_argument("--mesh", required=True, help="its sizes, as in 8, 2x4 or dp=2,tp=4")
    sub = command("check", _check, "prove specs on their samples")
    sub.add_argument(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="an op, a .py file, a module, or FILE.py:NAME; by default, every spec",
    )
    sub.add_argument(
        "--device", default="cpu", help="npu or cuda: also compare its kernels with the references"
    )
    sub.add_argument(
        "--chip", type=_chip_name, choices=CHIPS, help="make the references as strict as this chip"
    )
    add_arguments(command("draft", partial(run_draft, _usable_device), "write a spec", EXAMPLE))
    sub = command("replay", _replay, "run the accuracy watch's failing call again")
    sub.add_argument("file", type=Path)
    sub.add_argument("--device", default="cpu", help="where to run the kernel")
    sub.add_argument("--top", type=int, default=10, help="how many differences to list")
    return parser


def _error_message(error: BaseException) -> str:
    """What a user's samples or formula raises is given with its line."""
    if isinstance(error, (UsageError, SpecError, ShardingError, ReplayError)):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    last = [f for f in frames if not f.filename.startswith(torch.__path__[0] + os.sep)][-1]
    return f"{last.name} at {last.filename}:{last.lineno} raised {type(error).__name__}: {error}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(argv)
    words = getattr(options, "arguments", getattr(options, "targets", None))
    if rest and (words is None or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if words is not None:  # argparse stops a list at the first option
        words += rest
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a user's prints must not break the JSON
            options.loaded = TargetLoader()
            for target in options.imports:
                options.loaded.module(target)
            code, text, data = options.run(options)
    except (Exception, SystemExit) as error:  # 0 and 1 are verdicts, and this run has none
        print(f"npu-sharding: {_error_message(error)}", file=sys.stderr)
        code, text, data = 2, "", {"ok": False, "error": _error_message(error)}
    if options.json:  # JSON has no NaN or Infinity
        data = pytree.tree_map_only(float, lambda x: x if math.isfinite(x) else str(x), data)
        text = json.dumps(data, indent=2, default=str)
    try:
        print(text, end="\n" if text else "", flush=True)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return code
