"""The table of ops: their specs, and whose kernel and whose rule are in force."""

from __future__ import annotations

from typing import Any

from ..._adapter import ops, registry
from ..._adapter.registry_entry import RegistryEntry
from ..._notation.cases import AllOf
from ..._notation.checked import check_form
from ..._notation.form import Form
from ..._notation.rules import format_table
from ..._notation.signature import Signature, TensorInfo, parameters_of
from ..prove.samples import samples_of


def _forms(entry: RegistryEntry) -> list[Form]:
    """Return the complete cases, each once for all its layouts.

    A spec that is a function of the call is shown for its first sample.
    """
    if entry.spec.function is None:
        return list({id(case.written): case.written for case in entry.spec.resolved}.values())
    calls = (entry.spec.signature.map_tensors(TensorInfo.of, s) for s in samples_of(entry))
    return [form] if (form := next(map(entry.spec.form_for, calls), None)) else []


def _when(signature: Signature, when: Any) -> str:
    if isinstance(when, AllOf):
        return " and ".join(_when(signature, condition) for condition in when.conditions)
    if callable(when):
        named = [name for name in parameters_of(when) if name in signature.parameters]
        return f"a condition on {', '.join(named) or 'the call'} holds"

    def word(name: str, wanted: Any) -> str:
        if name in signature.tensors:
            return "given" if wanted else "absent"
        return " or ".join(map(repr, wanted if isinstance(wanted, tuple) else [wanted]))

    return " and ".join(f"{name} is {word(name, wanted)}" for name, wanted in (when or {}).items())


def _case(signature: Signature, form: Form) -> dict[str, Any]:
    checked = check_form(signature, form)
    return {
        "when": _when(signature, form.when),
        "layouts": {name: dict(table) for name, table in (form.layouts or {}).items()},
        "pattern": " ".join(form.pattern.split()) if form.layouts else str(checked.pattern),
        "split": list(checked.split),
        "linear": [form.linear] if isinstance(form.linear, str) else list(form.linear),
        "with": [name for name in ("where", "kernel", "body", "empty") if getattr(form, name)],
    }


def record_of(entry: RegistryEntry) -> dict[str, Any]:
    """`pattern`, `split` and `linear` are those of the first declared form, in its first layout."""
    spec, forms = entry.spec, _forms(entry)
    cases = [_case(spec.signature, form) for form in forms]
    declared = spec.forms or forms
    first = _case(spec.signature, declared[0]) if declared else {}
    kernel = "its own"
    if entry.schema:
        kernel = (
            "torch_npu (CPU: reference)" if ops.has_kernel(entry.op, "PrivateUse1") else "reference"
        )
    rule = "previous" if entry.had_rule else "none"
    if registry.is_active(entry):
        rule = "replicated (fallback)" if entry.is_replicated else "npu_sharding"
    varies = any(case["when"] or case["layouts"] for case in cases)
    return {
        "op": entry.spec.signature.name,
        "kernel": kernel,
        "rule": rule,
        "replaces_a_rule": entry.had_rule,
        "depends_on_call": spec.function is not None or varies,
        "pattern": str(check_form(spec.signature, declared[0]).pattern) if first else None,
        "split": first.get("split", []),
        "linear": first.get("linear", []),
        "cases": cases,
        "by_example": spec.function is not None,
    }


def format_records(records: list[dict[str, Any]]) -> str:
    header, *rows = format_table(
        [["op", "kernel", "rule"], *([r["op"], r["kernel"], r["rule"]] for r in records)]
    ).splitlines()
    lines = [header]
    for row, record in zip(rows, records, strict=True):
        lines += [row] if record["cases"] else [row, "    (depends on the call)"]
        for number, case in enumerate(record["cases"]):
            tests = [f"{name} is {' or '.join(table)}" for name, table in case["layouts"].items()]
            if when := " and ".join(filter(None, [*tests, case["when"]])):
                lines.append(f"  {'else ' * bool(number)}if {when}:")
            elif number:
                lines.append("  else:")
            lines.append(f"    {'for example, ' * record['by_example']}{case['pattern']}")
            for table in case["layouts"].values() if "<" in case["pattern"] else ():
                lines.append(f"    <...>: {'; '.join(f'{k} is {v}' for k, v in table.items())}")
            split, linear = " ".join(case["split"]), ", ".join(case["linear"])
            lines.append(f"    split: {split or '-'}; linear: {linear or '-'}")
            if case["with"]:
                lines[-1] += f"; with {', '.join(f'{name}=' for name in case['with'])}"
    return "\n".join(lines)
