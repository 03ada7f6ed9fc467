"""Plans without a process group."""

import itertools
import math

from npu_sharding._notation.rules import REPLICATE, rules_of
from npu_sharding._planning.plan import BORROWED, Plan
from npu_sharding._tools.cli.parsing import parse_call
from npu_sharding._tools.names import entries_named

SHAPES = {
    "npu_add_rms_norm": {"x1": "a,b,c", "x2": "a,b,c", "gamma": "c"},
    "npu_rms_norm_backward": {"dy": "a,c", "input": "a,c", "gamma": "c", "rstd": "a,1"},
    "npu_rotary_mul": {"input": "a,b,8", "r1": "a,1,8", "r2": "a,1,8"},
    "npu_moe_token_unpermute": {
        "permuted_tokens": "24,c",
        "sorted_indices": "24:int32",
        "probs": "6,4",
    },
}


def entry_of(name):
    return min(entries_named(name), key=lambda entry: len(entry.spec.signature.name))


def call_of(name, words, mesh):
    entry = entry_of(name)
    arguments, places = parse_call(entry, words.split(), mesh)
    return entry.call(arguments, mesh, places)


def random_call(pick, mesh_dims):
    name = pick(sorted(SHAPES))
    mesh = tuple(pick([2, 3, 4]) for _ in range(mesh_dims))
    sizes = {dim: str(pick([2, 5, 12, 64])) for dim in "abc"}
    words = []
    for tensor, shape in SHAPES[name].items():
        choices = [
            "R",
            *(f"S{d}" for d in range(shape.count(",") + 1)),
            *["P"] * ("int" not in shape),
        ]
        places = ",".join(pick(choices) for _ in mesh)
        words.append(f"{tensor}={shape.translate(str.maketrans(sizes))}:{places}")
    return call_of(name, " ".join(words), mesh)


def least_by_brute_force(call):
    """A mesh dim on which every input is replicated stays so."""
    rules = rules_of(call.binding)
    columns = [
        rules[:1] if set(column) == {REPLICATE} else rules
        for column in zip(*call.placements, strict=True)
    ]
    least = math.inf
    for plan in (Plan(call, chosen) for chosen in itertools.product(*columns)):
        # A body only adds bytes, and to measure them is slow.
        if (
            sum(move.bytes for move in plan.redistribution_transfers) < least
            and plan.why_invalid() is None
        ):
            least = min(least, planned(plan))
    return least


def planned(plan):
    """The bytes that the choice goes by: all but the slices that an empty shard borrows."""
    return plan.deferred_bytes + sum(
        t.bytes for t in plan.transfers if not t.tensor.startswith(BORROWED)
    )
