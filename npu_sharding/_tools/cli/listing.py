"""`npu-sharding list`: each op with all of its spec, and whose kernel and whose rule it runs.

A record holds one op as JSON data. The text is made from the records.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..._adapter import ops, registry
from ..._adapter.registry_entry import RegistryEntry
from ..._notation.cases import AllOf
from ..._notation.checked import check_form
from ..._notation.form import Body, Form, When
from ..._notation.rules import format_table
from ..._notation.signature import Signature, TensorInfo, parameters_of
from ..._notation.spec import plain_inputs
from ...op_specs._chips import limits_of
from ..prove.samples import samples_of

Record = dict[str, Any]


def record_of(entry: RegistryEntry) -> Record:
    """`pattern`, `split` and `linear` are those of the first declared form, in its first layout."""
    spec, forms = entry.spec, _forms(entry)
    signature = spec.signature
    cases = [_case_record(signature, form) for form in forms]
    has_conditions = any(case["when"] or case["layouts"] for case in cases)
    limits = limits_of(signature.name.removeprefix("npu::")) if entry.schema else []
    record = {
        "op": signature.name,
        "kernel": _whose_kernel(entry),
        "rule": _whose_rule(entry),
        "replaces_a_rule": entry.had_registration,
        "depends_on_call": spec.function is not None or has_conditions,
        "pattern": None,
        "split": [],
        "linear": [],
        "cases": cases,
        "by_example": spec.function is not None,
        "schema": entry.schema or None,
        "requires": _describe_functions(spec.requires),
        "unless": _describe_functions(spec.unless),
        "reads": (spec.reads or "").split(),
        "limits": [
            {"takes": text, "chips": list(chips), "effect": "warns" if manual_only else "refuses"}
            for text, chips, manual_only in limits
        ],
    }
    if declared := spec.forms or forms:
        first = _case_record(signature, declared[0])
        record["pattern"] = str(check_form(signature, declared[0]).pattern)
        record["split"], record["linear"] = first["split"], first["linear"]
    return record


def _whose_kernel(entry: RegistryEntry) -> str:
    if not entry.schema:
        return "its own"
    return "torch_npu (CPU: reference)" if ops.has_kernel(entry.op, "PrivateUse1") else "reference"


def _whose_rule(entry: RegistryEntry) -> str:
    if registry.is_active(entry):
        return "replicated (fallback)" if entry.is_replicated else "npu_sharding"
    return "previous" if entry.had_registration else "none"


def _forms(entry: RegistryEntry) -> list[Form]:
    """Return the complete cases, each once for all its layouts.

    A spec that is a function of the call is shown for its first sample.
    """
    spec = entry.spec
    if spec.function is None:
        return list({id(case.written): case.written for case in spec.resolved}.values())
    for sample in samples_of(entry):
        form = spec.form_for(spec.signature.map_tensors(TensorInfo.of, sample))
        return [form] if form else []
    return []


def _case_record(signature: Signature, form: Form) -> Record:
    checked = check_form(signature, form)
    return {
        "when": _when_text(signature, form.when),
        "layouts": {name: dict(table) for name, table in (form.layouts or {}).items()},
        "pattern": " ".join(form.pattern.split()) if form.layouts else str(checked.pattern),
        "split": list(checked.split),
        "linear": [form.linear] if isinstance(form.linear, str) else list(form.linear),
        "with": [name for name in ("where", "kernel", "body", "empty") if getattr(form, name)],
        "conditions": _describe_functions(form.when),
        "sizes": dict(form.sizes),
        "plain": list(plain_inputs(form)),
        "sequence": form.sequence.split(),
        "where": _describe_functions(form.where),
        "kernel": _describe_functions(form.kernel),
        "empty": _describe_functions(form.empty),
        "body": _body_record(form.body, checked.body_split) if form.body else None,
    }


def _body_record(body: Body, split: tuple[str, ...]) -> Record:
    all_reduces = {
        dim: [shapes] if isinstance(shapes, str) else list(shapes)
        for dim, shapes in body.all_reduces.items()
    }
    return {
        "function": _describe(body.run),
        "split": list(split),
        "all_reduces": all_reduces,
        "strided": body.strided,
        "empty": body.empty,
        "where": _describe_functions(body.where),
    }


def _when_text(signature: Signature, when: When | None) -> str:
    if isinstance(when, AllOf):
        return " and ".join(_when_text(signature, condition) for condition in when.conditions)
    if callable(when):
        names = [name for name in parameters_of(when) if name in signature.parameters]
        return f"a condition on {', '.join(names) or 'the call'} holds"
    tests = []
    for name, wanted in (when or {}).items():
        if name in signature.tensors:
            values = "given" if wanted else "absent"
        else:
            values = " or ".join(map(repr, wanted if isinstance(wanted, tuple) else [wanted]))
        tests.append(f"{name} is {values}")
    return " and ".join(tests)


def _describe_functions(option: When | None) -> list[str]:
    """Describe each function in an option. A case and its spec may each give one."""
    if isinstance(option, AllOf):
        return [text for condition in option.conditions for text in _describe_functions(condition)]
    return [_describe(option)] if callable(option) else []


def _describe(function: Callable[..., object]) -> str:
    """Return a function's name, and the first paragraph of its docstring."""
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    summary = " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
    return f"{name}: {summary}" if summary else name


def format_records(records: list[Record]) -> str:
    table = [["op", "kernel", "rule"], *([r["op"], r["kernel"], r["rule"]] for r in records)]
    header, *rows = format_table(table).splitlines()
    lines = [header]
    for row, record in zip(rows, records, strict=True):
        lines.append(row)
        if not record["cases"]:
            lines.append("    (depends on the call)")
        for number, case in enumerate(record["cases"]):
            if heading := _case_heading(case, is_first=number == 0):
                lines.append(f"  {heading}")
            lines += [f"    {line}" for line in _case_lines(case, record["by_example"])]
        lines += [f"  {line}" for line in _spec_lines(record)]
    return "\n".join(lines)


def _case_heading(case: Record, is_first: bool) -> str:
    tests = [f"{name} is {' or '.join(table)}" for name, table in case["layouts"].items()]
    if case["when"]:
        tests.append(case["when"])
    if not tests:
        return "" if is_first else "else:"
    keyword = "if" if is_first else "else if"
    return f"{keyword} {' and '.join(tests)}:"


def _case_lines(case: Record, by_example: bool) -> Iterator[str]:
    yield f"for example, {case['pattern']}" if by_example else case["pattern"]
    if "<" in case["pattern"]:
        for table in case["layouts"].values():
            yield f"<...>: {'; '.join(f'{name} is {dims}' for name, dims in table.items())}"
    yield f"split: {' '.join(case['split']) or '-'}; linear: {', '.join(case['linear']) or '-'}"
    if case["sizes"]:
        yield f"sizes: {'; '.join(f'{name} is {dims}' for name, dims in case['sizes'].items())}"
    for option in ("plain", "sequence"):
        if case[option]:
            yield f"{option}: {' '.join(case[option])}"
    for condition in case["conditions"]:
        if condition != "<lambda>":  # the heading says all that is known of that
            yield f"when: {condition}"
    for option in ("where", "kernel", "empty"):
        for function in case[option]:
            yield f"{option}: {function}"
    if body := case["body"]:
        yield f"body, for {' '.join(body['split'])}: {body['function']}"
        if takes := [kind for kind in ("strided", "empty") if body[kind]]:
            yield f"  takes {' and '.join(takes)} shards"
        for dim, shapes in body["all_reduces"].items():
            yield f"  all-reduces over {dim}: {', '.join(f'[{shape}]' for shape in shapes)}"
        for function in body["where"]:
            yield f"  where: {function}"


def _spec_lines(record: Record) -> Iterator[str]:
    """Yield what holds for all of an op's cases."""
    if record["schema"]:
        yield f"schema: {record['schema']}"
    for option in ("requires", "unless"):
        for function in record[option]:
            yield f"{option}: {function}"
    if record["reads"]:
        yield f"reads: {' '.join(record['reads'])}"
    for limit in record["limits"]:
        yield f"limit on {', '.join(limit['chips'])}: {limit['takes']} ({limit['effect']})"
