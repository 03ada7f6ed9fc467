"""The accuracy watch's report: a CSV file for each rank, written as the program runs."""

from __future__ import annotations

import csv
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._adapter import dtensors
from ..._adapter.call_site import Site
from ..._adapter.prepared import PreparedCall
from ..._notation.signature import Arguments
from .diagnosis import CheckResult, tensors_by_name

COLUMNS = (
    "order",
    "op",
    "file",
    "line",
    "shapes",
    "dtypes",
    "placements",
    "status",
    "cause",
    "tensor",
    "differing",
    "elements",
    "max_abs_diff",
    "max_abs_at",
    "max_rel_diff",
    "max_rel_at",
    "detail",
)


class CsvReport:
    """One rank's CSV file. `path` is None if it could not be created.

    A failure to write only warns. If this rank raised, the others would wait for it.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        self.path: Path | None = None
        self._has_warned = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.path = _create_new_file(folder, rank)
        except OSError as error:
            self._warn_once(error)
        self.write(COLUMNS)

    def write(self, row: Iterable[object]) -> None:
        """Append a row and close the file, so that a crash loses no row."""
        if self.path is None:
            return
        try:
            with self.path.open(
                "a", newline="", encoding="utf-8", errors="backslashreplace"
            ) as file:
                csv.writer(file).writerow(map(_escape_formula, row))
        except OSError as error:
            self._warn_once(error)

    def _warn_once(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"npu_sharding cannot write the report ({error}), and goes on checking. Set "
                "NPU_SHARDING_REPORT_DIR to a folder that you can write to.",
                stacklevel=2,
            )


def row_for(
    call_number: int, site: Site, prepared: PreparedCall, arguments: Arguments, result: CheckResult
) -> list[object]:
    """Return the cells for one call, in the order of `COLUMNS`."""
    tensors = tensors_by_name(prepared.signature, arguments)

    def for_each_tensor(describe: Callable[[Tensor], object]) -> str:
        return "; ".join(f"{name}: {describe(tensor)}" for name, tensor in tensors.items())

    cells: dict[str, object] = {
        "order": call_number,
        "op": prepared.signature.name,
        "file": site.file,
        "line": site.line,
        "shapes": for_each_tensor(lambda tensor: list(tensor.shape)),
        "dtypes": for_each_tensor(lambda tensor: str(tensor.dtype).removeprefix("torch.")),
        "placements": for_each_tensor(_format_placements),
        "status": result.status,
        "cause": result.cause,
        "tensor": result.tensor,
        "detail": result.detail,
    }
    difference = result.difference
    if difference is not None and difference.mismatch:
        cells["detail"] = f"{result.detail}: {difference.mismatch}"
    elif difference is not None:
        cells |= {
            "differing": difference.differing,
            "elements": difference.total,
            "max_abs_diff": difference.absolute,
            "max_abs_at": list(difference.absolute_at),
            "max_rel_diff": difference.relative,
            "max_rel_at": list(difference.relative_at),
        }
    return [cells.get(column, "") for column in COLUMNS]


def _format_placements(tensor: Tensor) -> str:
    if not isinstance(tensor, DTensor):
        return "plain"
    return " ".join(map(str, dtensors.placement_infos_of(dtensors.dtensor_spec_of(tensor))))


def _escape_formula(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe stops that."""
    if not isinstance(cell, str):
        return cell
    if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r", "\n")):
        return f"'{cell}"
    return cell


def _create_new_file(folder: Path, rank: int) -> Path:
    """Create `rank0.csv`, or if that exists, `rank0_run2.csv`, and so on.

    No file is overwritten, or a restart after a crash would lose the report of its cause.
    """
    path = folder / f"rank{rank}.csv"
    number = 1
    while True:
        try:
            path.touch(exist_ok=False)  # atomic, so two jobs in one folder cannot get one file
            return path
        except FileExistsError:
            number += 1
            path = folder / f"rank{rank}_run{number}.csv"
