"""The commands, and their arguments."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from ... import __version__
from ..._adapter.internals import pytree
from ..._adapter.planner import global_call, plan_for
from ..._adapter.registry_entry import RegistryEntry
from ..._errors import ShardingError, SpecError
from ..._stand_in import launcher, machine
from ..._stand_in.launcher import EXIT_BAD_INPUT
from ..._stand_in.strict import (
    chip_at_hand,
    reason_to_skip,
    reason_to_skip_op,
    strict_wrappers,
    wrapped_kernels,
)
from ..explain import describe
from ..prove.communication import NEEDS_REAL_RANKS, needs_real_ranks
from ..prove.samples import check_samples, samples_of
from ..watch.replay import replay
from ..watch.replay_file import ReplayError
from .drafting import draft_from_options
from .listing import format_records, record_of
from .parsing import parse_call, parse_mesh
from .targets import TargetLoader, UsageError

EXIT_OK = 0
EXIT_FAULT_FOUND = 1


class Outcome(NamedTuple):
    """What a command gives. `main` prints `text`, or with `--json`, `data`."""

    exit_code: int
    text: str
    data: object


Command = Callable[[argparse.Namespace, TargetLoader], Outcome]


def _entries_of_targets(options: argparse.Namespace, loader: TargetLoader) -> list[RegistryEntry]:
    entries: list[RegistryEntry] = []
    for target in options.targets or ["all"]:
        entries += loader.entries_of_target(target)
    return list(dict.fromkeys(entries))  # two targets may name the same op


def _list(options: argparse.Namespace, loader: TargetLoader) -> Outcome:
    records = [record_of(entry) for entry in _entries_of_targets(options, loader)]
    return Outcome(EXIT_OK, format_records(records), records)


def _explain(options: argparse.Namespace, loader: TargetLoader) -> Outcome:
    # Of several overloads, the default one has the shortest name.
    entry = min(loader.entries_of_op(options.op), key=lambda entry: len(entry.spec.signature.name))
    mesh = parse_mesh(options.mesh)
    arguments, placements = parse_call(entry, options.arguments, mesh)
    try:
        call = global_call(entry, arguments, mesh, placements)
        plan = plan_for(call) if call else None
        explanation = describe(entry, mesh, plan)
    except (TypeError, AttributeError, LookupError, ArithmeticError) as error:
        # A spec's own functions raise these for arguments that the op would never take.
        signature = entry.spec.signature
        shapes = ", ".join(
            f"'{name}' is {list(tensor.shape)}"
            for name, _, tensor in signature.each_tensor(arguments)
        )
        raise UsageError(
            f"{signature.name} takes no such call ({error}): {shapes}. See its pattern with `list`."
        ) from error
    return Outcome(EXIT_OK, str(explanation), explanation.to_dict())


def _check(options: argparse.Namespace, loader: TargetLoader) -> Outcome:
    device = _usable_device(options.device)
    entries = _entries_of_targets(options, loader)

    reports = []
    skipped = {}
    # On an NPU, the strict CPU kernels keep `check` from making up calls that it does not take.
    chip = chip_at_hand(options.chip, device)
    skip = partial(reason_to_skip, options.chip, device)
    for number, entry in enumerate(entries, 1):
        print(f"[{number}/{len(entries)}] {entry.spec.signature.name}", file=sys.stderr, flush=True)
        if reason := _reason_to_skip_entry(entry, options.chip, device):
            skipped[entry.spec.signature.name] = reason
            continue
        with wrapped_kernels(strict_wrappers(chip) if chip else {}):
            reports.append(check_samples(entry, device, skip))

    passed = sum(report.ok for report in reports)
    ok = passed > 0 and passed == len(reports)
    where = f"{device}, as strict as Ascend {options.chip}" if options.chip else device
    lines = [str(report) for report in reports]
    lines += [f"{name}: skipped: {reason}" for name, reason in skipped.items()]
    lines.append(f"{passed} of {len(reports)} specs hold on {where}.")
    data = {
        "ok": ok,
        "device": device,
        "reports": [report.to_dict() for report in reports],
        "skipped": skipped,
    }
    return Outcome(EXIT_OK if ok else EXIT_FAULT_FOUND, "\n".join(lines), data)


def _reason_to_skip_entry(entry: RegistryEntry, chip: str | None, device: str) -> str | None:
    if needs_real_ranks(entry, device):
        return f"{NEEDS_REAL_RANKS}."
    if entry.schema and entry.spec.samples and not samples_of(entry):
        return "it takes no DTensors, so it has no rule to prove."
    return reason_to_skip_op(chip, device, entry.op)


def _draft(options: argparse.Namespace, loader: TargetLoader) -> Outcome:
    draft = draft_from_options(options, loader, _usable_device(options.device))
    return Outcome(EXIT_OK, str(draft), draft.to_dict())


def _replay(options: argparse.Namespace, loader: TargetLoader) -> Outcome:
    result = replay(options.file.expanduser(), _usable_device(options.device), max(options.top, 0))
    return Outcome(EXIT_FAULT_FOUND if result.cause else EXIT_OK, str(result), result.to_dict())


def _usable_device(text: str) -> str:
    """Return the device's name in lower case, or raise if no tensor can be made on it."""
    device = text.strip().lower()
    try:
        torch.zeros(1, device=device).cpu()
    except Exception as error:  # each backend raises a type of its own
        reason = str(error).strip().splitlines()[0]
        raise UsageError(f"the device '{device}' cannot be used here: {reason}") from error
    return device


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="npu-sharding",
        description="List, explain and prove the sharding rules of fused ops, in one process.",
        epilog="Exit codes: 0 for success, 1 for a fault found, 2 for bad input.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--json", action="store_true", help="print JSON")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str, run: Command, description: str, example: str = ""
    ) -> argparse.ArgumentParser:
        command = subparsers.add_parser(
            name, help=description, description=description, epilog=example
        )
        command.set_defaults(run=run)
        # Without SUPPRESS, this default would undo a --json that stands before the command.
        command.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
        )
        command.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="FILE",
            help="first import a file or module that holds your own specs",
        )
        return command

    def add_targets(command: argparse.ArgumentParser) -> None:
        command.add_argument(
            "targets",
            nargs="*",
            metavar="TARGET",
            help="an op, a .py file, a module, or FILE.py:NAME; by default, every spec",
        )

    command = add_command(
        "list", _list, "show the ops, their specs, and whose kernel and rule are in force"
    )
    add_targets(command)

    command = add_command(
        "explain",
        _explain,
        "show the plan for a call, on a mesh of any size",
        "Example: npu_rms_norm input=8,4096,8192:bf16:S0,P gamma=8192:bf16 --mesh 8x128",
    )
    command.add_argument("op", help="an op's name, FILE.py:NAME or MODULE:NAME")
    command.add_argument(
        "arguments",
        nargs="+",
        metavar="NAME=VALUE",
        help="a tensor is SHAPE[:DTYPE][:PLACEMENTS]; fp32 and replicated unless given",
    )
    command.add_argument("--mesh", required=True, help="its sizes, as in 8, 2x4 or dp=2,tp=4")

    command = add_command("check", _check, "prove specs on their samples")
    add_targets(command)
    command.add_argument(
        "--device", default="cpu", help="npu or cuda: also compare its kernels with the references"
    )
    command.add_argument(
        "--chip",
        type=machine.chip_name,
        choices=tuple(machine.DEVICE_NAMES),
        help="make the references as strict as this chip",
    )

    command = add_command(
        "draft",
        _draft,
        "write a spec",
        "Example: my_ops.py:norm x=4,6,8:bf16 w=8:bf16 eps=1e-5 --reference norm_formula",
    )
    command.add_argument("op", help="FILE.py:NAME, MODULE:NAME, or NAMESPACE::OP")
    command.add_argument(
        "arguments", nargs="*", metavar="NAME=VALUE", help="a random tensor is SHAPE:DTYPE"
    )
    where = "in the op's file, or as FILE.py:NAME"
    command.add_argument(
        "--samples", metavar="NAME", help=f"a list of calls or a function that returns one, {where}"
    )
    command.add_argument("--reference", metavar="NAME", help=f"the op's formula, {where}")
    command.add_argument("--device", default="cpu", help="where to run the op")

    command = add_command("replay", _replay, "run the accuracy watch's failing call again")
    command.add_argument("file", type=Path)
    command.add_argument("--device", default="cpu", help="where to run the kernel")
    command.add_argument("--top", type=int, default=10, help="how many differences to list")

    # It passes the command's output on, and so has neither --json nor --import.
    description = launcher.DESCRIPTION
    command = subparsers.add_parser("run", help=description, description=description)
    command.set_defaults(run=launcher.run)
    launcher.add_arguments(command)
    return parser


def _parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line, whose NAME=VALUE words and targets may also follow an option.

    argparse ends a list of positional arguments at the first option, as in `x=4 --mesh 2 w=4`.
    """
    parser = _parser()
    options, leftover = parser.parse_known_args(argv)
    if not leftover:
        return options
    positional = getattr(options, "arguments", None)
    if positional is None:
        positional = getattr(options, "targets", None)
    if positional is None or any(word.startswith("-") for word in leftover):
        parser.error(f"unrecognized arguments: {' '.join(leftover)}")
    positional.extend(leftover)
    return options


def _run_command(options: argparse.Namespace) -> Outcome:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a user's prints must not break the JSON
            loader = TargetLoader()
            for source in options.imports:
                loader.module(source)
            return options.run(options, loader)
    except (Exception, SystemExit) as error:
        # An uncaught exception would exit with 1, and a user's `sys.exit()` with 0. Both codes
        # would pass for the command's result.
        message = _error_message(error)
        print(f"npu-sharding: {message}", file=sys.stderr)
        return Outcome(EXIT_BAD_INPUT, "", {"ok": False, "error": message})


def _error_message(error: BaseException) -> str:
    """Return our own errors' text. For any other, add the last line outside torch that ran."""
    if isinstance(error, (UsageError, SpecError, ShardingError, ReplayError)):
        return str(error)
    torch_folder = torch.__path__[0] + os.sep
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if not frame.filename.startswith(torch_folder)][-1]
    return f"{last.name} at {last.filename}:{last.lineno} raised {type(error).__name__}: {error}"


def _to_json(data: object) -> str:
    """JSON has no NaN or infinity, so those become strings."""
    data = pytree.tree_map_only(float, lambda x: x if math.isfinite(x) else str(x), data)
    return json.dumps(data, indent=2, default=str)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of the process, and return its exit code."""
    options = _parse_options(argv)
    if options.run is launcher.run:
        return launcher.run(options)
    outcome = _run_command(options)
    text = _to_json(outcome.data) if options.json else outcome.text
    try:
        print(text, end="\n" if text else "", flush=True)
    except BrokenPipeError:
        # The reader has gone, as `| head` does. Python's flush at exit would raise this again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return outcome.exit_code
