"""What the installed torch-npu wheel lacks, and the tests that are known to fail beside it."""

import re
import sys

import npu_sharding  # noqa: F401 (it imports the wheel)
from npu_sharding._adapter.vendor import wheel_is_imported
from npu_sharding.library import Operator

_version = sys.modules["torch_npu"].__version__ if wheel_is_imported() else None
#: Such as (2, 13), or None without the wheel.
WHEEL = _version and tuple(map(int, _version.split(".")[:2]))
#: It then runs the v3 attention ops while context parallelism is on.
HAS_RING_ATTENTION = bool(WHEEL) and WHEEL >= (2, 11)

_LACKS_4_BITS = (2, 9), (2, 12), "its Meta kernel refuses or misreads a 4-bit format"
_DROPS_HANDLERS = (2, 11), (2, 12), "its ring attention does not put back our handlers"
_LACKS_SINKS = (2, 9), (2, 12), "its sparse attention has no sinks"
_SAVES_NOTHING = (2, 9), (2, 10), "its Meta kernel refuses return_value and return_softmax_lse"
#: By how a test's name starts: the first and the last wheel beside which it fails, and why.
_KNOWN_FAILURES = {
    "test_byte_targets[permute, Shard(0)]": (
        (2, 9),
        (2, 10),
        "without npu_moe_token_permute_grad_v2, the backward pass sends more",
    ),
    "test_each_op_in_a_full_graph[attention, BSH]": (
        (2, 9),
        (2, 12),
        "its Meta kernel gives the output the width of the query, not of the value",
    ),
    "test_shapes_and_dtypes_are_the_wheels[dynamic_quant, sample 7]": (
        (2, 9),
        (2, 14),
        "its Meta kernel gives int4 values with a scale for each column the wrong shape",
    ),
    "test_shapes_and_dtypes_are_the_wheels[fusion_attention_v2, sample 3]": (
        (2, 9),
        (2, 14),
        "its Meta kernel gives the statistics in TND the shape that they have in other layouts",
    ),
    "test_shapes_and_dtypes_are_the_wheels[grouped_dynamic_mx_quant, sample 2]": _LACKS_4_BITS,
    "test_shapes_and_dtypes_are_the_wheels[all_gather_quant_mm]": _LACKS_4_BITS,
    "test_shapes_and_dtypes_are_the_wheels[quant_mm_reduce_scatter]": _LACKS_4_BITS,
    "test_shapes_and_dtypes_are_the_wheels[lightning_indexer, sample": _SAVES_NOTHING,
    "test_shapes_and_dtypes_are_the_wheels[sparse_flash_attention]": _SAVES_NOTHING,
    "test_shapes_and_dtypes_are_the_wheels[sparse_flash_attention, sample": _SAVES_NOTHING,
    "test_heads_split_with_no_traffic[empty]": _SAVES_NOTHING,
    "test_rules[npu::npu_sparse_flash_attention]": _LACKS_SINKS,
    "test_rules[npu::npu_sparse_lightning_indexer_grad_kl_loss]": _LACKS_SINKS,
    "test_ours_stays_when_context_parallelism_goes_on_and_off": _DROPS_HANDLERS,
    "test_ring_attention_stays_in_force_while_context_parallelism_is_on": _DROPS_HANDLERS,
    "test_one_call_is_not_shared_with_it[forward True": (
        (2, 14),
        (2, 14),
        "its ring attention raises TypeError, as torch calls its strategy with other arguments",
    ),
}


def known_failure(test):
    """Return why the test of this name fails beside the installed wheel, or None."""
    for start, (first, last, reason) in _KNOWN_FAILURES.items():
        if WHEEL and first <= WHEEL <= last and test.startswith(start):
            return f"torch-npu {_version}: {reason}"
    return None


def lacking_ops_in(error):
    """Return the ops that an error or its causes name, and that we declare but the wheel lacks."""
    text = ""
    while error is not None:
        text, error = f"{text} {error}", error.__cause__
    lacking = {operator.name for operator in declared_operators() if operator.op is None}
    return sorted(lacking & set(re.findall(r"\w+", text)))


def declared_operators():
    """Return each `Operator` that a page declares, whether or not the wheel has its op."""
    operators = set()
    for name, module in list(sys.modules.items()):
        if name.startswith("npu_sharding.op_specs"):
            operators.update(x for x in vars(module).values() if isinstance(x, Operator))
    return operators
