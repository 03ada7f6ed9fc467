"""Compare a kernel and its derivative with the op's formula."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..._errors import ShardingError
from .compare import compare, is_left_out
from .findings import Failure, Report, caught
from .gradients import Gradients
from .sample_call import Sample
from .simulate import Results, name_of, run_whole


def check_against_reference(
    sample: Sample, gradients: Gradients | None, report: Report, reference: Any
) -> None:
    """Compare the kernel with its formula, unless it is the formula, and then the derivative."""
    if reference is None:
        report.notes.append(
            "without reference=, a threshold that none of these values reaches goes unseen."
        )
        return
    if sample.under_test.reference:
        report.failures += kernel_failures(sample, _run_reference(sample), "the kernel")
        report.basis.append("the values of the reference")
    if gradients and gradients.weights:
        if (failures := gradients.against(reference)) is None:
            report.notes.append("autograd does not run on the reference, to test the derivative.")
        else:
            report.failures += failures
            report.basis.append("the gradients of the reference")


def _run_reference(sample: Sample) -> Results:
    under_test: Any = sample.under_test
    signature, returned = sample.signature, []

    def reference(**arguments: Any) -> Any:
        returned.append(result := under_test.reference(**arguments))
        return result if signature.returns else None

    for arguments in (sample.arguments, under_test.on("cpu", sample.arguments)):
        with caught() as errors:
            results = run_whole(reference, signature, arguments)
        if errors:
            continue
        if not signature.returns and returned[-1] is not None:
            written = ", ".join(f"'{key}'" for key in results)
            raise ShardingError(
                f"the op returns nothing, and its reference returns {type(returned[-1]).__name__}. "
                f"Let the reference write to {written} in place, as the op does, and return None."
            )
        return results
    raise ShardingError(f"the reference raises on the sample: {errors[0]!r}")


def kernel_failures(sample: Sample, expected: Results, kernel: str) -> Iterator[Failure]:
    for key in {**sample.expected, **sample.under_test.used(expected)}:
        actual, wanted, before = sample.expected.get(key), expected.get(key), sample.before(key)
        d = compare(actual, wanted, sample.tolerance(wanted), before=before)
        if not d.ok and not is_left_out(actual, wanted):
            problem, name = f"{kernel} is not the reference: {d}", name_of(None, key)
            yield Failure(sample.signature.name, problem, "", (), "", name, d.differing, d.absolute)
