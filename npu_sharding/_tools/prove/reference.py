"""Compare the values of a kernel and of its derivative with those of the op's formula."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..._errors import ShardingError
from .compare import compare, is_left_out
from .findings import Failure, Report, caught
from .gradients import Gradients
from .sample_call import Sample
from .simulate import Results, result_name, run_whole


def check_against_reference(
    sample: Sample,
    gradients: Gradients | None,
    report: Report,
    reference: Callable[..., object] | None,
) -> None:
    """Compare the kernel and the derivative with the reference, and add the outcome to `report`."""
    if reference is None:
        report.notes.append(
            "without reference=, a threshold that none of these values reaches goes unseen."
        )
        return
    if sample.under_test.reference:  # it is None where the reference is the op's CPU kernel
        expected = _run_reference(sample.under_test.reference, sample)
        report.failures += kernel_failures(sample, expected, "the kernel")
        report.basis.append("the values of the reference")
    if gradients is not None and gradients.grad_outputs:
        failures = gradients.reference_failures(reference)
        if failures is None:
            report.notes.append("autograd does not run on the reference, to test the derivative.")
        else:
            report.failures += failures
            report.basis.append("the gradients of the reference")


def _run_reference(reference: Callable[..., object], sample: Sample) -> Results:
    """Run the reference on the sample's device, or on the CPU if it raises there."""
    signature = sample.signature
    returned: object = None

    def call_reference(**arguments: object) -> object:
        nonlocal returned
        returned = reference(**arguments)
        return returned if signature.returns else None

    for arguments in (sample.arguments, sample.under_test.to_device("cpu", sample.arguments)):
        with caught() as errors:
            results = run_whole(call_reference, signature, arguments)
        if errors:
            continue
        if not signature.returns and returned is not None:
            written = ", ".join(f"'{key}'" for key in results)
            raise ShardingError(
                f"the op returns nothing, and its reference returns {type(returned).__name__}. "
                f"Let the reference write to {written} in place, as the op does, and return None."
            )
        return results
    raise ShardingError(f"the reference raises on the sample: {errors[0]!r}")


def kernel_failures(
    sample: Sample, reference_results: Results, kernel_name: str
) -> Iterator[Failure]:
    """Yield a failure for each result of the sample that is not the reference's."""
    keys = sample.expected | sample.under_test.without_placeholders(reference_results)
    for key in keys:
        actual = sample.expected.get(key)
        expected = reference_results.get(key)
        if actual is None and key[0] in sample.under_test.optional_aliases:
            continue
        rtol = sample.tolerance(expected)
        difference = compare(actual, expected, rtol, before=sample.value_before(key))
        if not difference.ok and not is_left_out(actual, expected):
            yield Failure(
                sample.signature.name,
                f"{kernel_name} is not the reference: {difference}",
                output=result_name(None, key),
                differing=difference.differing,
                largest=difference.absolute,
            )
