"""The accuracy watch's report: a CSV file for each rank, written as the run goes."""

from __future__ import annotations

import csv
import itertools
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.distributed.tensor import DTensor

from ..._adapter import dtensors
from ..._adapter.call_site import Site
from ..._adapter.prepared import PreparedCall
from ..._notation.pattern import item_name
from ..._notation.signature import Arguments
from .diagnosis import CheckResult

COLUMNS = (
    "order", "op", "file", "line", "shapes", "dtypes", "placements", "status", "cause", "tensor",
    "differing", "elements", "max_abs_diff", "max_abs_at", "max_rel_diff", "max_rel_at", "detail",
)  # fmt: skip


def _escape_formula(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe stops that."""
    is_formula = isinstance(cell, str) and (
        cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in tuple("\t\r\n")
    )
    return f"'{cell}" if is_formula else cell


def row_for(
    order: int, site: Site, prepared: PreparedCall, arguments: Arguments, verdict: CheckResult
) -> list[Any]:
    tensors = {item_name(n, i): t for n, i, t in prepared.signature.each_tensor(arguments)}

    def listed(describe: Any) -> str:
        return "; ".join(f"{name}: {describe(tensor)}" for name, tensor in tensors.items())

    def placements(tensor: Any) -> str:
        if not isinstance(tensor, DTensor):
            return "plain"
        return " ".join(map(str, dtensors.placement_infos_of(dtensors.dtensor_spec_of(tensor))))

    figures: list[Any] = [""] * 6
    detail = verdict.detail
    if (d := verdict.difference) and d.mismatch:
        detail += f": {d.mismatch}"
    elif d:
        figures = [
            d.differing,
            d.total,
            d.absolute,
            list(d.absolute_at),
            d.relative,
            list(d.relative_at),
        ]
    call = (
        listed(lambda t: list(t.shape)),
        listed(lambda t: str(t.dtype).removeprefix("torch.")),
        listed(placements),
    )
    return [order, prepared.signature.name, *site, *call, *verdict[:3], *figures, detail]


class CsvReport:
    """An earlier run's file is never overwritten: a restart after a crash would lose the cause.

    A failure to write only warns. If this rank raised, the others would wait for it.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        self.path: Path | None = None
        self._has_warned = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.path = _create_new_file(folder, rank)
        except OSError as error:
            self._warn(error)
        self.write(list(COLUMNS))

    def write(self, row: list[Any]) -> None:
        if self.path is None:
            return
        try:
            with self.path.open(
                "a", newline="", encoding="utf-8", errors="backslashreplace"
            ) as file:
                csv.writer(file).writerow(map(_escape_formula, row))
        except OSError as error:
            self._warn(error)

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"npu_sharding cannot write the report ({error}), and goes on checking. Set "
                "NPU_SHARDING_REPORT_DIR to a folder that you can write to.",
                stacklevel=2,
            )


def _create_new_file(folder: Path, rank: int) -> Path:
    """Create the file in the step that finds its name free, so no other job can take it too."""
    for run in itertools.count(1):
        path = folder / f"rank{rank}{f'_run{run}' if run > 1 else ''}.csv"
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    return path
