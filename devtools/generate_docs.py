"""Write docs/api.md, and the table of ops in docs/ops.md: `./dev run -m devtools.generate_docs`.

The text must not depend on the version of Python or torch, since tests/test_docs.py compares it
with the files. So annotations are shown as the source spells them, and are never evaluated.
It imports `npu_sharding.testing`, which needs the pytest that `./dev test` installs.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import ForwardRef, NamedTuple

from devtools.processes import ROOT
from npu_sharding._adapter import registry
from npu_sharding._notation.checked import CheckedForm, check_form
from npu_sharding._notation.spec import Spec

COMMAND = "./dev run -m devtools.generate_docs"
API_PAGE = ROOT / "docs" / "api.md"
OPS_PAGE = ROOT / "docs" / "ops.md"
MODULES = [
    "npu_sharding",
    "npu_sharding.debug",
    "npu_sharding.testing",
    "npu_sharding.moe",
    "npu_sharding.spmd",
    "npu_sharding.library",
]
TABLE_START = f"<!-- Start of the table that `{COMMAND}` writes. -->\n"
TABLE_END = "<!-- End of the generated table. -->\n"
LINE_WIDTH = 100
#: The sections of a docstring that hold one "name: text" for each item.
LIST_SECTIONS = {"Args": "Arguments", "Attributes": "Attributes", "Raises": "Raises"}


# The public names


class PublicName(NamedTuple):
    """A function, fixture or class; or a method or property, among the `members` of its class."""

    name: str
    signature: str
    docstring: str
    members: tuple[PublicName, ...] = ()
    is_class: bool = False


def public_names(module_name: str) -> list[PublicName]:
    """Describe what a module has in `__all__`, in alphabetical order, but for its submodules."""
    module = importlib.import_module(module_name)
    described = []
    for name in sorted(module.__all__, key=lambda name: (name.lower(), name)):
        value = getattr(module, name)
        if inspect.isclass(value):
            described.append(describe_class(name, value))
        elif not inspect.ismodule(value):
            described.append(_describe_function(name, value))
    return described


def _describe_function(name: str, function: Callable[..., object]) -> PublicName:
    original = inspect.unwrap(function)
    decorator = ""
    # A fixture is an object of pytest's from version 8.4, and a marked function before.
    if "Fixture" in type(function).__name__ or hasattr(function, "_pytestfixturefunction"):
        decorator = "@pytest.fixture\n"
    elif inspect.isgeneratorfunction(original) and not inspect.isgeneratorfunction(function):
        decorator = "@contextmanager\n"
    return PublicName(name, decorator + _def_line(name, original), docstring_of(original))


def describe_class(name: str, cls: type) -> PublicName:
    """Describe a class with its public members, also those from its bases in the same package."""
    package = cls.__module__.partition(".")[0]
    bases = [base for base in reversed(cls.__mro__) if base.__module__.partition(".")[0] == package]
    members = {}
    for base in bases:
        for member_name, value in vars(base).items():
            if not member_name.startswith("_") and (member := _describe_member(member_name, value)):
                members[member_name] = member
    signature = _class_lines(name, cls, bases)
    return PublicName(name, signature, docstring_of(cls), tuple(members.values()), is_class=True)


def _describe_member(name: str, value: object) -> PublicName | None:
    """Describe a method or a property. Return None for an attribute."""
    if isinstance(value, property):
        decorator, function = "@property\n", value.fget
    elif isinstance(value, functools.cached_property):
        decorator, function = "@property\n", value.func
    elif isinstance(value, (classmethod, staticmethod)):
        decorator, function = f"@{type(value).__name__}\n", value.__func__
    elif inspect.isfunction(value):
        decorator, function = "", value
    else:
        return None
    return PublicName(name, decorator + _def_line(name, function), docstring_of(function))


def docstring_of(value: object) -> str:
    """Return the docstring in the source: none that is inherited, or that `dataclass` made up."""
    text = inspect.cleandoc(value.__doc__ or "")
    if inspect.isclass(value) and text.startswith(f"{value.__name__}("):
        return ""
    return text


# Signatures


class _Source(str):
    """Text that `inspect` prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _annotation(annotation: object) -> _Source:
    if isinstance(annotation, ForwardRef):  # a NamedTuple wraps the annotations of its fields
        annotation = annotation.__forward_arg__
    if not isinstance(annotation, str):
        raise TypeError(
            f"the annotation {annotation} is evaluated, so its text depends on the versions. "
            "Add `from __future__ import annotations` to its module."
        )
    return _Source(annotation)


def _parameter_list(start: str, parameters: Iterable[inspect.Parameter], end: str) -> str:
    """Return the parameters between `start` and `end`, one to a line if they need several."""
    words = []
    previous_kind = None
    for parameter in parameters:
        kind = parameter.kind
        if previous_kind is parameter.POSITIONAL_ONLY and kind is not previous_kind:
            words.append("/")
        if kind is parameter.KEYWORD_ONLY and previous_kind not in (kind, parameter.VAR_POSITIONAL):
            words.append("*")
        if parameter.annotation is not parameter.empty:
            parameter = parameter.replace(annotation=_annotation(parameter.annotation))
        words.append(str(parameter))
        previous_kind = kind
    if previous_kind is inspect.Parameter.POSITIONAL_ONLY:
        words.append("/")

    one_line = f"{start}({', '.join(words)}){end}"
    if len(one_line) <= LINE_WIDTH:
        return one_line
    return "\n".join([f"{start}(", *(f"    {word}," for word in words), f"){end}"])


def _def_line(name: str, function: Callable[..., object]) -> str:
    signature = inspect.signature(function)
    returns = ""
    if signature.return_annotation is not signature.empty:
        returns = f" -> {_annotation(signature.return_annotation)}"
    return _parameter_list(f"def {name}", signature.parameters.values(), returns)


def _class_lines(name: str, cls: type, bases: list[type]) -> str:
    """Show a record of public fields by its constructor, and any other class by its attributes."""
    if issubclass(cls, Exception):
        return f"class {name}({cls.__base__.__name__})"
    if dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
        parameters = _fields_as_parameters(cls)
        if not any(parameter.name.startswith("_") for parameter in parameters):
            return _parameter_list(f"class {name}", parameters, "")

    attributes = {}
    for base in bases:
        for attribute, annotation in _attributes_in_source(base):
            if not attribute.startswith("_") and not attributes.get(attribute):
                attributes[attribute] = annotation
    if not attributes:
        return f"class {name}"
    lines = [f"class {name}:"]
    for attribute, annotation in sorted(attributes.items()):
        lines.append(f"    {attribute}: {annotation}" if annotation else f"    {attribute}")
    return "\n".join(lines)


def _fields_as_parameters(cls: type) -> list[inspect.Parameter]:
    parameters = dict(inspect.signature(cls).parameters)
    if dataclasses.is_dataclass(cls):
        for declared in dataclasses.fields(cls):
            if declared.init and declared.default_factory is not dataclasses.MISSING:
                default = declared.default_factory()  # or it would print as <factory>
                parameters[declared.name] = parameters[declared.name].replace(default=default)
    return list(parameters.values())


def _attributes_in_source(cls: type) -> Iterator[tuple[str, str]]:
    """Yield what the class annotates or `__init__` assigns to `self`, with its annotation or ""."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    for statement in definition.body:
        if isinstance(statement, ast.AnnAssign):
            yield ast.unparse(statement.target), ast.unparse(statement.annotation)
        elif isinstance(statement, ast.FunctionDef) and statement.name == "__init__":
            for node in ast.walk(statement):
                if isinstance(node, ast.AnnAssign) and _is_attribute_of_self(node.target):
                    yield node.target.attr, ast.unparse(node.annotation)
                elif _is_attribute_of_self(node) and isinstance(node.ctx, ast.Store):
                    yield node.attr, ""


def _is_attribute_of_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"


# Docstrings as Markdown


def as_markdown(docstring: str) -> str:
    """Turn a docstring's sections into lists, and its indented code into fenced blocks."""
    blocks = []
    # A blank line ends a block, unless the indented text of that block goes on after it.
    for block in re.split(r"\n\n+(?=\S)", docstring):
        heading, _, rest = block.partition("\n")
        section = re.fullmatch(r"(\w+):", heading)
        if section is None:
            prose, _, indented = block.partition("\n\n")
            blocks.append(_fenced(prose) if prose.startswith(">>>") else _prose(prose))
            if indented:
                blocks.append(_fenced(indented))
        elif section[1] in LIST_SECTIONS:
            blocks += [f"**{LIST_SECTIONS[section[1]]}**", _item_list(rest)]
        elif section[1] in ("Example", "Examples"):
            blocks += [f"**{section[1]}**", _fenced(rest)]
        else:
            blocks += [f"**{section[1]}**", _prose(textwrap.dedent(rest).strip())]
    return "\n\n".join(blocks)


def _item_list(section: str) -> str:
    items = []
    for item in re.split(r"\n+(?=\S)", textwrap.dedent(section).strip()):
        names, _, text = " ".join(item.split()).partition(": ")
        quoted = ", ".join(f"`{name}`" for name in names.split(", "))
        items.append(f"- {quoted}: {_prose(text)}")
    return "\n".join(items)


def _fenced(code: str) -> str:
    code = textwrap.dedent(code).strip()
    if code.startswith("```"):
        return code
    return f"```python\n{code}\n```"


def _prose(text: str) -> str:
    """Outside `code`, escape what Markdown would take for markup, and link the manual's pages."""
    pieces = re.split(r"(`+[^`]*`+)", text)
    for index in range(0, len(pieces), 2):
        escaped = re.sub(r"[*<]", r"\\\g<0>", pieces[index])
        pieces[index] = re.sub(r"docs/(\w+\.md)", r"[\1](\1)", escaped)
    return "".join(pieces)


# docs/api.md


def api_page() -> str:
    """Return the text of docs/api.md."""
    contents = ["| Module | Names |", "|---|---|"]
    sections = []
    for module_name in MODULES:
        names = public_names(module_name)
        links = [_link(public.name, _title(module_name, public)) for public in names]
        contents.append(f"| {_link(module_name, module_name)} | {', '.join(links)} |")
        module = importlib.import_module(module_name)
        sections += [f"## `{module_name}`", as_markdown(docstring_of(module))]
        for public in names:
            sections += _section("###", module_name, public)
    blocks = [
        f"<!-- `{COMMAND}` writes this page. To change it, edit the docstrings. -->",
        "# API reference",
        "Every public name, with its signature and docstring. "
        "[The glossary](glossary.md) explains the terms.",
        "\n".join(contents),
        *sections,
    ]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _section(level: str, owner: str, public: PublicName) -> list[str]:
    heading = f"{level} {_title(owner, public)}"
    blocks = [heading, _fenced(public.signature), as_markdown(public.docstring)]
    for member in public.members:
        blocks += _section(f"{level}#", public.name, member)
    return blocks


def _title(owner: str, public: PublicName) -> str:
    """Anchors are in lower case, so `Draft` and `draft` need the word "class" to differ."""
    name = f"`{owner}.{public.name}`"
    return f"class {name}" if public.is_class else name


def _link(text: str, title: str) -> str:
    return f"[`{text}`](#{anchor_of(title)})"


def anchor_of(title: str) -> str:
    """Return the anchor that GitHub gives to a heading."""
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


# The table in docs/ops.md


@dataclass
class _Row:
    """What the cases of an op with one short pattern allow, taken together."""

    split: list[str] = field(default_factory=list)
    body_split: list[str] = field(default_factory=list)
    linear: list[str] = field(default_factory=list)


def built_in_specs() -> dict[str, Spec]:
    """Return the spec of each op in `torch.ops.npu`, sorted by the op's name."""
    specs = {}
    for op, entry in registry.entries.items():
        if op.namespace == "npu":
            specs[op.name().removeprefix("npu::")] = entry.spec
    return dict(sorted(specs.items()))


def _short_pattern(case: CheckedForm) -> str:
    """Return the pattern with only its first output, and its required or linear inputs."""
    linear = {name for group in case.linear for name in group.inputs}
    inputs = [
        str(operand)
        for name, operand in case.inputs.items()
        if name in linear or not operand.optional
    ]
    return f"{', '.join(inputs)} -> {case.pattern.outputs[0]}"


def _rows_of(spec: Spec) -> dict[str, _Row]:
    if spec.function is not None:
        return {"(depends on the call)": _Row()}
    rows: dict[str, _Row] = {}
    for resolved in spec.resolved:
        case = check_form(spec.signature, resolved.written)
        row = rows.setdefault(_short_pattern(case), _Row())
        row.split += [dim for dim in case.split if dim not in case.body_split]
        row.body_split += case.body_split
        row.linear += [" ".join(group.inputs) for group in case.linear]
    return rows


def _cell(items: Iterable[str]) -> str:
    text = ", ".join(f"`{item}`" for item in sorted(set(items)))
    return text.replace("|", "\\|")


def ops_table() -> str:
    """Return a row for each pattern of each forward op, and then the names of the other ops."""
    lines = [
        "| Op | Pattern | Dims that split | Dims that split through a body | Linear inputs |",
        "|---|---|---|---|---|",
    ]
    others = []
    for name, spec in built_in_specs().items():
        if re.search(r"^_|_grad|_backward", name):
            others.append(name)
            continue
        op_column = [name]
        for pattern, row in _rows_of(spec).items():
            columns = op_column, [pattern], row.split, row.body_split, row.linear
            lines.append(f"| {' | '.join(map(_cell, columns))} |")
            op_column = []
    sentence = f"The backward ops and torch_npu's private ops have specs too: {_cell(others)}."
    return "\n".join([*lines, "", textwrap.fill(sentence, LINE_WIDTH), ""])


def ops_page() -> str:
    """Return the text of docs/ops.md, with a fresh table between the two markers."""
    before, start, rest = OPS_PAGE.read_text(encoding="utf-8").partition(TABLE_START)
    _, end, after = rest.partition(TABLE_END)
    if not end:
        raise ValueError(f"docs/ops.md lacks a marker. It needs both:\n{TABLE_START}{TABLE_END}")
    return f"{before}{start}\n{ops_table()}\n{end}{after}"


if __name__ == "__main__":
    for path, text in ((API_PAGE, api_page()), (OPS_PAGE, ops_page())):
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {path.relative_to(ROOT)}")
