"""`npu-sharding run`: give the stand-in device to every Python process of a command.

It puts a private folder first on `PYTHONPATH`. That holds a small `torch_npu` package and its
metadata, so `import torch` loads it through the entry point that would load the wheel, and an
installed wheel is hidden.

This module does not import torch, which raises beside a wheel that cannot load.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import counters, machine, report

DESCRIPTION = "run a command with a stand-in npu device in each of its Python processes"
EXIT_NO_NPU_OP = 1
EXIT_BAD_INPUT = 2

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
#: The terminal sends these to every process in the foreground.
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")

#: The package `torch_npu`. The end of `npu_sharding/__init__.py` reads its settings and fills it.
#: torch calls `_autoload` while either package may be half imported, so that does nothing.
_TORCH_NPU = '''\
"""npu_sharding's stand-in for torch_npu. `npu-sharding run` wrote this file, and removes it."""

import sys as _sys

_stand_in_settings = {settings!r}


def _autoload():
    pass


# This Python may be another than the launcher's, and lack the package.
_sys.path.append({root!r})
try:
    import npu_sharding as _npu_sharding
finally:
    del _sys.path[-1]
'''


class _Refused(Exception):
    """The command is not started. The text says why."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Example: --chip A2 -- torchrun --nproc-per-node 4 train.py"
    parser.add_argument(
        "--chip",
        type=machine.chip_name,
        choices=tuple(machine.DEVICE_NAMES),
        default=machine.DEFAULT_CHIP,
        help="the chip whose limits hold (default: %(default)s)",
    )
    parser.add_argument(
        "--devices",
        type=int,
        default=machine.DEFAULT_DEVICES,
        metavar="N",
        help="how many devices the machine has (default: %(default)s)",
    )
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the report as JSON")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def exit_if_this_is_the_launcher() -> None:
    """Given a first argument `run`: if the program is `npu-sharding`, run the command and exit."""
    if sys.argv[0] == "-m":  # Python is still importing the module whose name follows
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    else:
        program = Path(sys.argv[0]).stem
    if program in ("npu-sharding", "npu_sharding") and not sys.argv[0].endswith(".py"):
        sys.exit(main(sys.argv[2:]))


def main(argv: Sequence[str]) -> int:
    """Run the arguments that follow `run`, and return the exit code."""
    parser = argparse.ArgumentParser(prog="npu-sharding run", description=DESCRIPTION)
    add_arguments(parser)
    return run(parser.parse_args(argv))


def run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    report_file = options.report and options.report.expanduser()
    try:
        torch_version = importlib.metadata.version("torch")
        _require_usable(command, options.devices, report_file, torch_version)
        with tempfile.TemporaryDirectory(prefix="npu-sharding-") as folder:
            _write_package(Path(folder), options.chip, options.devices, torch_version)
            exit_code = _run_to_end(command, folder)
            sections = report.merge(counters.read_all(Path(folder)))
    except _Refused as refusal:
        print(f"npu-sharding: {refusal}", file=sys.stderr)
        return EXIT_BAD_INPUT

    print(report.summary(sections, options.chip), file=sys.stderr)
    if report_file:
        data = {"chip": options.chip, "command": command, "exit_code": exit_code, **sections}
        report_file.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")
    if exit_code == 0 and not sections[counters.OPS]:
        print(
            "npu-sharding: no NPU op ran, so this run proves nothing about NPU code. Check that "
            "the program puts its tensors on `npu`, and that its fused kernels are turned on.",
            file=sys.stderr,
        )
        return EXIT_NO_NPU_OP
    return exit_code


def _require_usable(
    command: Sequence[str], devices: int, report_file: Path | None, torch_version: str
) -> None:
    if not command:
        raise _Refused("there is no command. Put one after `--`, as in `run -- python train.py`.")
    if not 1 <= devices <= machine.MAX_DEVICES:
        raise _Refused(f"--devices is {devices}. Pass a number from 1 to {machine.MAX_DEVICES}.")
    if report_file is not None:
        target = report_file if report_file.exists() else report_file.parent
        is_file_in_folder = report_file.parent.is_dir() and not report_file.is_dir()
        if not (is_file_in_folder and os.access(target, os.W_OK)):
            raise _Refused(f"--report cannot write '{report_file}'. Name a file in a folder.")
    if reason := machine.reason_to_refuse(torch_version):
        raise _Refused(reason)


def _write_package(folder: Path, chip: str, devices: int, torch_version: str) -> None:
    version = torch_version.partition("+")[0]
    settings = {"chip": chip, "devices": devices, "folder": str(folder)}
    root = str(Path(__file__).parents[2])
    metadata = f"torch_npu-{version}.dist-info"
    files = {
        "torch_npu/__init__.py": _TORCH_NPU.format(settings=settings, root=root),
        f"{metadata}/METADATA": f"Metadata-Version: 2.1\nName: torch_npu\nVersion: {version}\n",
        f"{metadata}/entry_points.txt": "[torch.backends]\ntorch_npu = torch_npu:_autoload\n",
        f"{metadata}/top_level.txt": "torch_npu\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def _run_to_end(command: Sequence[str], folder: str) -> int:
    """Run the command, and pass signals on to it. Return its exit code as a shell would."""
    paths = filter(None, [folder, os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    child: subprocess.Popen[bytes] | None = None
    before_start: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        if child is None:
            before_start.append(number)
        elif not (signal.Signals(number).name in _FROM_KEYBOARD and _is_in_foreground()):
            child.send_signal(number)

    # A signal that we were told to ignore, as by `nohup`, stays ignored in the command too.
    numbers = [signal.Signals[name] for name in _PASSED_ON]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        try:
            child = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise _Refused(
                f"cannot start '{command[0]}': {error.strerror}. Put a program and its arguments "
                "after `--`, as separate words, as in `run -- python train.py`."
            ) from None
        for early in before_start:
            child.send_signal(early)
        exit_code = child.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return 128 - exit_code if exit_code < 0 else exit_code


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:  # there is no terminal
        return False
