"""The table of ops: their specs, and whose kernel and whose rule are in force."""

from __future__ import annotations

from typing import Any

from ..._adapter import ops, registry
from ..._adapter.record import OpRecord
from ..._notation.checked import check_form
from ..._notation.form import Form
from ..._notation.rules import format_table
from ..._notation.signature import TensorInfo
from ..prove.samples import samples_of


def _form(entry: OpRecord) -> Form | None:
    """A spec that is a function of the call is shown for its first sample."""
    if entry.spec.function is None:
        return entry.spec.form
    calls = (entry.spec.signature.map_tensors(TensorInfo.of, s) for s in samples_of(entry))
    return next(map(entry.spec.form_for, calls), None)


def record_of(entry: OpRecord) -> dict[str, Any]:
    form = _form(entry)
    kernel = "its own"
    if entry.schema:
        kernel = (
            "torch_npu (CPU: reference)" if ops.has_kernel(entry.op, "PrivateUse1") else "reference"
        )
    rule = "previous" if entry.had_rule else "none"
    if registry.is_in_force(entry):
        rule = "replicated (fallback)" if entry.is_replicated else "npu_sharding"
    checked = form and check_form(entry.spec.signature, form)
    linear = form.linear if form else []
    return {
        "op": entry.spec.signature.name,
        "kernel": kernel,
        "rule": rule,
        "replaces_a_rule": entry.had_rule,
        "depends_on_call": entry.spec.function is not None,
        "pattern": checked and str(checked.pattern),
        "split": list(checked.split) if checked else [],
        "linear": [linear] if isinstance(linear, str) else list(linear),
    }


def format_records(records: list[dict[str, Any]]) -> str:
    header, *rows = format_table(
        [["op", "kernel", "rule"], *([r["op"], r["kernel"], r["rule"]] for r in records)]
    ).splitlines()
    lines = [header]
    for row, record in zip(rows, records, strict=True):
        lead = "for example, " if record["depends_on_call"] else ""
        lines += [
            row,
            f"    {lead}{record['pattern']}" if record["pattern"] else "    (depends on the call)",
        ]
        if record["pattern"]:
            lines.append(
                f"    split: {' '.join(record['split']) or '-'};"
                f" linear: {', '.join(record['linear']) or '-'}"
            )
    return "\n".join(lines)
