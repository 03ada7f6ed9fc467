"""How much `draft` finds, and whether it is ever wrong: `python -m benchmarks.drafts [-v]`."""

import statistics
import sys

import torch

from devtools.draft_scores import score_built_in, score_small
from devtools.small_ops import KERNELS, TRAPS
from npu_sharding._adapter import registry
from npu_sharding._tools.prove.samples import samples_of


def main():
    torch.set_num_threads(1)
    built_in = {
        entry.spec.signature.name: entry
        for entry in registry.entries.values()
        if entry.schema and samples_of(entry) and not entry.spec.communicates
    }
    score_small(KERNELS["l2_norm"])  # pays for torch's lazy imports
    print("| Ops | Reference | Count | With every rule | With a wrong rule | Median CPU time |")
    print("|---|---|---|---|---|---|")
    for title, table, run in (
        ("Small kernels", KERNELS, score_small),
        ("Traps", TRAPS, score_small),
        ("Built-in", built_in, score_built_in),
    ):
        for with_reference in (True,) if table is built_in else (True, False):
            scores = {name: run(item, with_reference) for name, item in table.items()}
            whole = sum(not s.missed for s in scores.values())
            # A built-in spec leaves out the valid rules that never pay, so it cannot judge.
            wrong = "" if table is built_in else sum(bool(s.extra) for s in scores.values())
            median = statistics.median(s.seconds for s in scores.values())
            cells = title, "yes" if with_reference else "no", len(scores), whole, wrong
            print(f"| {' | '.join(map(str, cells))} | {median:.1f} s |", flush=True)
            for name, s in scores.items():
                if "-v" in sys.argv and (s.missed or s.extra):
                    print(f"    {name}: missed {s.missed}, beyond the truth {s.extra}")


if __name__ == "__main__":
    main()
