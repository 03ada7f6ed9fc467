"""The manual's code runs, and what it shows is what the code prints."""

import re
import shlex
import sys

import pytest
import torch
from support.plans import call_of

from devtools.processes import ROOT
from npu_sharding._notation.rules import rules_of
from npu_sharding._tools.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^ *```", (ROOT / page).read_text(), re.M | re.S)
    return [re.sub(rf"^{indent}", "", code, flags=re.M) for indent, code in found]


def rule_rows(page):
    """Return the placements in each row of the page's first table of rules."""
    table = re.search(r"^\| Rule.*?\n\n", (ROOT / page).read_text(), re.M | re.S)[0]
    return [re.findall(r"`([A-Z_][^`]*)`(?= \|)", row) for row in table.splitlines()[2:-1]]


def in_torchs_words(op, words):
    def spelled(place):
        if place.split_factor > 1:
            return f"_StridedShard({place.dim}, split_factor={place.split_factor})"
        return {"R": "Replicate", "S": f"Shard({place.dim})", "P": "Partial(sum)"}[place.kind]

    rules = rules_of(call_of(op, words, (2,)).binding)
    return [[spelled(place) for place in (*rule.inputs, *rule.outputs)] for rule in rules]


def test_readme_shows_a_real_spec_beside_its_rules():
    lines = blocks("README.md", "python")[0].strip().removesuffix(")").splitlines()
    source = (ROOT / "op_specs" / "swiglu.py").read_text()
    assert all(line.partition("  #")[0] in source for line in lines)
    assert rule_rows("README.md") == in_torchs_words("npu_swiglu", "input=4,6,8")


def test_notations_code_runs_and_gives_the_table_of_rules():
    exec("".join(blocks("docs/notation.md", "python")), {"__name__": "manual"})
    assert rule_rows("docs/notation.md") == in_torchs_words("project", "x=4,6 w=6,8")


@pytest.mark.skipif("torch_npu" in sys.modules, reason="beside the wheel, no op is defined")
def test_op_that_the_contributors_page_adds_holds(capsys):
    exec(blocks("docs/contributing.md", "python")[0], {})
    assert main(["check", "npu_square", "npu_square_backward"]) == 0
    assert torch.ops.npu.npu_square(torch.tensor([3.0])).item() == 9


@pytest.mark.parametrize("page", ["docs/planning.md", "docs/attention.md"])
def test_commands_print_what_the_page_shows(page, capsys):
    (block,) = blocks(page, "console")
    command, _, shown = block.partition("\n")
    assert main(shlex.split(command)[2:]) == 0
    assert capsys.readouterr().out == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
