"""The manual's code runs, what it shows is what the code prints, and its generated parts are fresh.

The README's script and the tutorial start ranks, so test_examples.py runs those.
"""

from __future__ import annotations

import re
import shlex
import sys
from dataclasses import KW_ONLY, dataclass, field

import pytest
import torch
from support.placing import torch_before
from support.plans import call_of
from support.wheels import WHEEL

from devtools import generate_docs
from devtools.fake_mesh import fake_mesh
from devtools.manual import code_blocks, read
from devtools.processes import ROOT
from npu_sharding._notation.rules import rules_of
from npu_sharding._tools.cli import main
from npu_sharding.library import declare

DOCS = [f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md"))]
PAGES = ["README.md", "README.zh.md", "CHANGELOG.md", *DOCS]
REGENERATE = f"Run: {generate_docs.COMMAND}"
without_the_wheel = pytest.mark.skipif(
    "torch_npu" in sys.modules, reason="beside the wheel, no op is defined"
)


def run_python_blocks(page, **names):
    exec("".join(code_blocks(page, "python")), {"__name__": "manual", **names})


def rule_rows(page):
    """Return the placements in each row of the page's first table of rules."""
    table = re.search(r"^\| (Rule|规则).*?\n\n", read(page), re.M | re.S)[0]
    return [re.findall(r"`([A-Z_][^`]*)`(?= \|)", row) for row in table.splitlines()[2:-1]]


def in_torchs_words(op, words):
    def spelled(place):
        if place.split_factor > 1:
            return f"_StridedShard({place.dim}, split_factor={place.split_factor})"
        return {"R": "Replicate", "S": f"Shard({place.dim})", "P": "Partial(sum)"}[place.kind]

    rules = rules_of(call_of(op, words, (2,)).binding)
    return [[spelled(place) for place in (*rule.inputs, *rule.outputs)] for rule in rules]


def link_targets(page):
    """Return the file and the anchor of each link within the repository."""
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page))


def anchors_in(text):
    prose = re.sub(r"^ *```.*?^ *```", "", text, flags=re.M | re.S)
    return [generate_docs.anchor_of(title) for title in re.findall(r"^#+ (.*)", prose, re.M)]


# The READMEs


def test_readme_shows_a_real_spec_beside_its_rules():
    _, spec, _ = code_blocks("README.md", "python")
    source = read("op_specs/swiglu.py")
    assert [line for line in spec.splitlines() if line not in source] == []
    assert rule_rows("README.md") == in_torchs_words("npu_swiglu", "input=4,6,8")


def test_readmes_own_kernel_passes_its_check():
    _, _, own_kernel = code_blocks("README.md", "python")
    exec(own_kernel, {"__name__": "manual"})


def test_chinese_readme_has_the_same_code_rules_and_links():
    def links_to_other_pages(page):
        return [link for link in link_targets(page) if link[0] and "README" not in link[0]]

    assert code_blocks("README.zh.md") == code_blocks("README.md")
    assert rule_rows("README.zh.md") == rule_rows("README.md")
    assert links_to_other_pages("README.zh.md") == links_to_other_pages("README.md")


@pytest.mark.parametrize(
    ("page", "heading"), [("README.md", "Figures"), ("README.zh.md", "性能数据")]
)
def test_readmes_figures_are_those_of_the_performance_page(page, heading):
    def numbers(text):
        return set(re.findall(r"\d+(?:\.\d+)*", text))

    section = read(page).split(f"## {heading}\n")[1].split("\n## ")[0]
    assert numbers(section)
    assert numbers(section) <= numbers(read("docs/performance.md"))


# The pages


def test_notations_code_runs_and_gives_the_table_of_rules():
    run_python_blocks("docs/notation.md")
    assert rule_rows("docs/notation.md") == in_torchs_words("project", "x=4,6 w=6,8")


def test_context_page_shows_code_that_the_tests_run():
    *of_example, delta_rule, _ = code_blocks("docs/context.md", "python")
    functions = "\n".join(of_example).split("\n\n")[2:]  # after the imports
    assert len(functions) == 6
    assert [f for f in functions if f not in read("examples/halo_and_scan.py")] == []
    assert delta_rule in read("tests/distributed/test_delta_rule.py")
    run_python_blocks("docs/context.md")


@pytest.mark.parametrize(
    "page", ["attention", "fused", "ops", "quantised", "sparse_attention", "troubleshooting"]
)
def test_code_that_needs_a_mesh_runs(page):
    """The pages assert placements and bytes, which a mesh that sends nothing gives too."""
    if page == "ops" and torch_before("2.13"):
        pytest.skip("flatten makes no strided shard")
    with fake_mesh(*([2, 2] if page == "fused" else [2])) as mesh:
        run_python_blocks(f"docs/{page}.md", mesh=mesh)


@without_the_wheel
def test_op_that_the_contributors_page_adds_holds(capsys):
    page = {"__name__": "npu_sharding.op_specs.square", "__package__": "npu_sharding.op_specs"}
    exec(code_blocks("docs/contributing.md", "python")[0], page)
    assert main(["check", "npu_square", "npu_square_backward"]) == 0
    assert torch.ops.npu.npu_square(torch.tensor([3.0])).item() == 9


@pytest.mark.parametrize("page", ["docs/planning.md", "docs/attention.md"])
def test_commands_print_what_the_page_shows(page, capsys):
    (block,) = code_blocks(page, "console")
    command, _, shown = block.partition("\n")
    assert main(shlex.split(command)[2:]) == 0
    assert capsys.readouterr().out == shown


def test_call_on_the_command_lines_page_is_accepted():
    (command,) = code_blocks("docs/cli.md", "sh")
    assert main(shlex.split(command)[1:]) == 0


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in link_targets(page):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            assert anchor in anchors_in(path.read_text(encoding="utf-8")), target


def test_readme_links_every_page():
    assert set(DOCS) <= {target for target, _ in link_targets("README.md")}


def test_glossary_explains_each_term_in_two_lines_with_a_link():
    _, *terms = read("docs/glossary.md").split("\n- ")
    assert terms
    assert [term for term in terms if len(term.splitlines()) > 2 or "](" not in term] == []


# The generated parts


def test_api_page_is_fresh():
    assert read("docs/api.md") == generate_docs.api_page(), f"docs/api.md is stale. {REGENERATE}"


def test_every_public_name_has_a_docstring():
    lacking = []
    for module in generate_docs.MODULES:
        for public in generate_docs.public_names(module):
            if not public.docstring:
                lacking.append(f"{module}.{public.name}")
            for member in public.members:
                if not member.docstring:
                    lacking.append(f"{module}.{public.name}.{member.name}")
    assert not lacking, f"Write a docstring for {', '.join(lacking)}. {REGENERATE}"


def test_table_of_ops_is_fresh():
    page = read("docs/ops.md")
    table = page.partition(generate_docs.TABLE_START)[2].partition(generate_docs.TABLE_END)[0]
    listed = re.findall(r"`(_?npu_[\w.]+)`", table)
    lacking = sorted(set(listed) - set(generate_docs.built_in_specs()))
    if WHEEL and lacking:
        pytest.skip(f"the installed torch_npu has no {', '.join(lacking)}")
    assert page == generate_docs.ops_page(), f"The table in docs/ops.md is stale. {REGENERATE}"


@without_the_wheel
def test_a_new_op_gets_its_row_in_the_table():
    op = declare("npu_column_sums(Tensor x, Tensor? unused=None) -> Tensor", "y")
    op.spec("x: b d, unused?: - -> y: d | sum b", split="d b", linear="x")
    row = r"| `npu_column_sums` | `x: b d -> y: d \| sum b` | `b`, `d` |  | `x` |"
    assert row in generate_docs.ops_table().splitlines()


@dataclass
class Undocumented:
    size: int | None
    _: KW_ONLY
    names: list[str] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        """Whether it has no size."""

    def grow(self, by: int = 1, /) -> None: ...

    def _hidden(self) -> None: ...


def test_a_class_is_described_as_its_source_spells_it():
    described = generate_docs.describe_class("Box", Undocumented)
    assert described.signature == "class Box(size: int | None, *, names: list[str] = [])"
    assert described.docstring == ""
    assert [(member.signature, member.docstring) for member in described.members] == [
        ("@property\ndef is_empty(self) -> bool", "Whether it has no size."),
        ("def grow(self, by: int = 1, /) -> None", ""),
    ]


DOCSTRING = """\
Take *b dims, as `x: *b` does. See docs/notation.md.

    take(x)

Args:
    rtol, atol: how far
        it may be off: a little.
    x: a <tensor>.

Returns:
    The same.

Example:
    ```python
    y = take(x)

    y.sum()
    ```"""

MARKDOWN = """\
Take \\*b dims, as `x: *b` does. See [notation.md](notation.md).

```python
take(x)
```

**Arguments**

- `rtol`, `atol`: how far it may be off: a little.
- `x`: a \\<tensor>.

**Returns**

The same.

**Example**

```python
y = take(x)

y.sum()
```"""


def test_a_docstring_becomes_markdown():
    assert generate_docs.as_markdown(DOCSTRING) == MARKDOWN
