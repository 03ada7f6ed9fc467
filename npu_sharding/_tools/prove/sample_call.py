"""The op under test, and one call of it with its results on whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._adapter import ops
from ..._adapter.registry_entry import RegistryEntry
from ..._errors import ShardingError
from ..._notation.checked import check_form
from ..._notation.form import Form
from ..._notation.pattern import item_name
from ..._notation.signature import Arguments, Signature
from ..._notation.spec import Spec
from . import harsher_data
from .communication import alone
from .compare import (
    Difference,
    OutputKey,
    abs_differences,
    comparable,
    compare,
    is_identical,
    is_inexact,
    is_wide_float,
)
from .findings import caught
from .simulate import SEED, Results, leaf_copy, results_of, run_whole
from .tolerance import result_tolerance

_LARGE_SAMPLE_BYTES = 2**20


class OpUnderTest(NamedTuple):
    """An op or a function, with what `check` and `draft` must know to call it.

    Attributes:
        reference: its formula. None if it has none, or if the formula is its CPU kernel, as for
            the ops that `library.declare` defines.
        reads: the spec's `reads=`: the inputs whose values a plan depends on. They stay on the
            CPU, and their values are never changed.
        unused_returns: the positions of the returns that the pattern marks `-`. They are
            placeholders, which a kernel need not write.
        optional_aliases: the positions of those like `saved?: alias(x)`, which it may leave out.
    """

    op: Callable[..., object]
    signature: Signature
    reference: Callable[..., object] | None = None
    reads: str | None = None
    unused_returns: Collection[int] = ()
    optional_aliases: Collection[int] = ()

    @classmethod
    def of(cls, entry: RegistryEntry, arguments: Arguments | None = None) -> OpUnderTest:
        """`arguments` select the spec's case. Without them, no return counts as unused."""
        spec = entry.spec
        reference = None if entry.schema else entry.reference
        form = None if arguments is None else spec.form_for(spec.infos(arguments))
        outputs = () if form is None else check_form(spec.signature, form).outputs
        unused_returns = [position for position, output in outputs if output.role == "unused"]
        aliases = [position for position, output in outputs if output.is_optional_alias]
        return cls(entry.op, spec.signature, reference, spec.reads, unused_returns, aliases)

    @property
    def is_op(self) -> bool:
        """Whether torch's dispatcher knows it, as it does not know a Python function."""
        return isinstance(self.op, ops.Op)

    def without_reference(self) -> OpUnderTest:
        return self._replace(reference=None)

    def without_placeholders(self, results: Results) -> Results:
        """Drop the unused returns. One of several elements is kept, whatever the spec says."""
        return {
            key: value
            for key, value in results.items()
            if key[0] not in self.unused_returns or (value is not None and value.numel() > 1)
        }

    def tensors(self, arguments: Arguments) -> dict[str, Tensor]:
        """Return the tensors among the arguments, under names such as `x` and `xs[1]`."""
        return {
            item_name(name, index): tensor
            for name, index, tensor in self.signature.each_tensor(arguments)
        }

    def require_plain_tensors(self, arguments: Arguments) -> None:
        for name, tensor in self.tensors(arguments).items():
            if hasattr(tensor, "placements") or tensor.is_meta:
                what = "a meta tensor" if tensor.is_meta else "a DTensor"
                raise ShardingError(f"'{name}' is {what}. Pass plain, whole tensors with values.")

    def map_tensors(self, function: Callable[[Tensor], Tensor], arguments: Arguments) -> Arguments:
        """Apply a function to each tensor. Those that `reads` names keep their old value."""
        read_names = (self.reads or "").split()
        unchanged = {name: arguments[name] for name in read_names if name in arguments}
        return self.signature.map_tensors(function, arguments) | unchanged

    def to_device(self, device: str, arguments: Arguments) -> Arguments:
        def move(tensor: Tensor) -> Tensor:
            return tensor.detach().to(device).requires_grad_(tensor.requires_grad)

        return self.map_tensors(move, arguments)


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Run a block with a fixed CPU seed and with autograd on, and restore the caller's state."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(SEED + seed)
        yield


class Sample:
    """One call on whole tensors. The constructor runs it.

    Attributes:
        description: how the call differs from the user's, as in "large values". It is empty for
            the user's own call, which `compare_result` compares more strictly.
        tensors: the input tensors, by name.
        infos: the arguments, with a `TensorInfo` for each tensor.
        expected: the results of the call, which every plan must reproduce.
        uses_rng: whether the call drew from one of torch's default generators.

    Raises:
        ShardingError: if the op raises, or writes to an input without declaring that.
    """

    def __init__(
        self, under_test: OpUnderTest, arguments: Arguments, description: str = ""
    ) -> None:
        self.under_test = under_test
        self.arguments = arguments
        self.description = description
        self.signature = under_test.signature
        self.tensors = under_test.tensors(arguments)
        self.infos = Spec(self.signature, Form(""), reads=under_test.reads).infos(arguments)
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
        self.is_large = self.nbytes >= _LARGE_SAMPLE_BYTES
        self._harsher_cache: dict[int, Sample | None] = {}

        copies = self.signature.map_tensors(leaf_copy, arguments)
        rng_states = self._rng_states()
        try:
            with torch.no_grad(), alone():
                results = results_of(self.signature, copies, under_test.op(**copies))
        except Exception as error:
            raise ShardingError(f"the op raises on the whole sample: {error}") from error
        self.expected = under_test.without_placeholders(results)
        self.uses_rng = not all(map(torch.equal, rng_states, self._rng_states()))

        for name, copy in under_test.tensors(copies).items():
            if name not in self.expected and not is_identical(copy, self.tensors[name]):
                fix = "Declare that in its schema" if under_test.is_op else "Let it work on a copy"
                raise ShardingError(f"the op writes to its input '{name}'. {fix}.")

    @classmethod
    def from_user_call(cls, under_test: OpUnderTest, arguments: Arguments) -> Sample:
        """Make a sample of a user's call, and raise if no rule could be proven on it.

        Constant float tensors get noise, since a weight of all ones would hide a wrong rule.
        """
        add_noise = partial(harsher_data.apply_change, harsher_data.add_noise_if_constant)
        sample = cls(under_test, under_test.map_tensors(add_noise, arguments))
        if sample.is_random():
            raise ShardingError(
                "it draws random numbers, or two calls on one sample differ. No split can be "
                "proven for such randomness: leave these calls out of the spec, with when=."
            )
        tensors = [value for value in sample.expected.values() if isinstance(value, Tensor)]
        if not any(comparable(tensor).isfinite().any() for tensor in tensors):
            raise ShardingError("its outputs hold no finite value to compare. Change the sample.")
        return sample

    @property
    def survives_bad_indices(self) -> bool:
        """False if an input may hold indices on a device, where a bad index ends the process."""
        return all(t.device.type == "cpu" or t.is_floating_point() for t in self.tensors.values())

    def _rng_states(self) -> list[Tensor]:
        devices = {t.device for t in self.tensors.values() if t.device.type != "cpu"}
        on_devices = [torch.get_device_module(device).get_rng_state(device) for device in devices]
        return [torch.get_rng_state(), *on_devices]

    def is_random(self) -> bool:
        """Whether the op drew random numbers, or gives other results when it is called again."""
        again = run_whole(self.under_test.op, self.signature, self.arguments)
        if self.uses_rng:
            return True
        return not all(self.compare_result(key, again[key]).ok for key in self.expected)

    def with_arguments(self, arguments: Arguments, description: str = "") -> Sample | None:
        """Return another call of the same op, or None if the op refuses the arguments."""
        is_on_npu = any(tensor.device.type == "npu" for tensor in self.tensors.values())
        with caught():
            # A chip runs some calls that its manual forbids, and gives garbage. The op's strict
            # CPU kernel refuses those.
            if is_on_npu and ops.has_kernel(self.under_test.op, "CPU"):
                on_cpu = self.under_test.to_device("cpu", arguments)
                run_whole(self.under_test.op, self.signature, on_cpu)
            return Sample(self.under_test, arguments, description)
        return None

    def scaled(self, names: Collection[str], factor: float) -> Sample | None:
        """Return the call with these inputs multiplied, or None if the op refuses it."""
        chosen = {id(self.tensors[name]) for name in names}

        def scale(tensor: Tensor) -> Tensor:
            if id(tensor) not in chosen:
                return tensor
            return (tensor.detach() * factor).requires_grad_(tensor.requires_grad)

        return self.with_arguments(self.signature.map_tensors(scale, self.arguments))

    @cached_property
    def in_fp32(self) -> Sample:
        """The call with fp32 for its 16-bit floats, whose tolerance can hide a wrong rule.

        It is this sample itself if there are none, or if the op refuses fp32.
        """
        half_dtypes = (torch.float16, torch.bfloat16)
        if not any(tensor.dtype in half_dtypes for tensor in self.tensors.values()):
            return self

        def upcast(tensor: Tensor) -> Tensor:
            if tensor.dtype not in half_dtypes:
                return tensor
            return tensor.detach().float().requires_grad_(tensor.requires_grad)

        return self.with_arguments(self.signature.map_tensors(upcast, self.arguments)) or self

    def harsher_samples(self) -> Iterator[Sample]:
        """Yield the calls with harsher data that the op accepts."""
        changes = harsher_data.changes_for(self.tensors.values())
        for number, (description, change) in enumerate(changes):
            if number in self._harsher_cache:
                sample = self._harsher_cache[number]
            else:
                sample = self._with_change(change, description, seed=number)
                if not self.is_large:  # keeping large samples would take too much memory
                    self._harsher_cache[number] = sample
            if sample is not None:
                yield sample

    def _with_change(
        self, change: harsher_data.Change, description: str, seed: int
    ) -> Sample | None:
        """Return None if the change leaves all tensors as they are, or if the op refuses it."""
        with seeded(seed):
            apply = partial(harsher_data.apply_change, change)
            arguments = self.under_test.map_tensors(apply, self.arguments)
        changed = self.under_test.tensors(arguments)
        if all(map(is_identical, changed.values(), self.tensors.values())):
            return None
        return self.with_arguments(arguments, description)

    def value_before(self, key: OutputKey | str) -> Tensor | None:
        """For an input that the op writes to, return its value before the call."""
        return self.tensors[key] if isinstance(key, str) else None

    def tolerance(self, result: object) -> float:
        return result_tolerance(result, self.tensors.values())

    def compare_result(
        self,
        key: OutputKey | str,
        actual: object,
        terms: Tensor | None = None,
        allow_non_finite: bool = False,
    ) -> Difference:
        """Compare one result with the expected one. `terms` is as for `compare`.

        Data that the user did not choose may be ill-conditioned, so a sample with a `description`
        gets more room. An element is skipped if it is not finite in the whole call. So is one that
        is not finite in `actual`, if that is a `Partial` sum or with `allow_non_finite`. And a
        result may be off by 8 times as much as rounding errors in the inputs move it.
        """
        expected = self.expected[key]
        before = self.value_before(key)
        rtol = self.tolerance(expected)
        difference = compare(actual, expected, rtol, terms=terms, before=before)
        if difference.ok or difference.mismatch or not self.description:
            return difference

        assert isinstance(actual, Tensor)  # other values are equal, or a mismatch
        sensitivity = self._sensitivity.get(key, 0.0)
        if not is_inexact(expected):  # such as an argmax, which a near tie may decide
            return Difference(0, 0) if sensitivity else difference

        skipped = ~comparable(expected).isfinite()
        if terms is not None or allow_non_finite:
            skipped |= ~comparable(actual).isfinite()
        actual = torch.where(skipped, comparable(expected), comparable(actual)).to(expected)
        # `compare` allows an error of `rtol * terms`.
        scale = torch.tensor(8 * sensitivity / rtol, dtype=torch.float64, device="cpu")
        if terms is not None:
            scale = scale.maximum(terms)
        return compare(actual, expected, rtol, terms=scale, before=before)

    @cached_property
    def _sensitivity(self) -> dict[OutputKey | str, float]:
        """The most that an element of each result moves when the inputs' last bits change."""
        sensitivity: dict[OutputKey | str, float] = {}
        for seed in range(2):
            with seeded(seed):
                arguments = self.signature.map_tensors(_change_last_bits, self.arguments)
                other = self.with_arguments(arguments)
            if other is None:
                continue
            for key, value in other.expected.items():
                expected = self.expected.get(key)
                if not isinstance(expected, Tensor) or expected.numel() == 0:
                    continue
                if value.shape == expected.shape:
                    moved = float(
                        abs_differences(value, expected).nan_to_num_(nan=0, posinf=0).max()
                    )
                    sensitivity[key] = max(moved, sensitivity.get(key, 0.0))
        return sensitivity


def _change_last_bits(tensor: Tensor) -> Tensor:
    if not is_wide_float(tensor):
        return tensor
    relative_error = torch.randint(-2, 3, tensor.shape, device="cpu").to(tensor)
    relative_error *= torch.finfo(tensor.dtype).eps
    return (tensor.detach() * (1 + relative_error)).requires_grad_(tensor.requires_grad)
