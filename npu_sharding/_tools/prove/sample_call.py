"""What is on trial: an op, and one call of it with the results on whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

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
from .compare import (
    Difference,
    Key,
    comparable,
    compare,
    gaps,
    is_identical,
    is_inexact,
)
from .findings import caught
from .simulate import SEED, Results, fresh, results_of, run_whole
from .tolerance import result_tolerance


class OpUnderTest(NamedTuple):
    """An op or a function. `reference` is its formula, if that is not the kernel itself.

    `reads` names the inputs whose values a plan depends on. They stay on the CPU, and never vary.
    `unused` has the places of the returns that are placeholders, which a kernel need not write.
    """

    op: Callable[..., Any]
    signature: Signature
    reference: Callable[..., Any] | None = None
    reads: str | None = None
    unused: Collection[int] = ()

    @classmethod
    def of(cls, entry: RegistryEntry, arguments: Arguments | None = None) -> OpUnderTest:
        spec, reference = entry.spec, None if entry.schema else entry.reference
        form = None if arguments is None else spec.form_for(spec.infos(arguments))
        outputs = check_form(spec.signature, form).outputs if form else ()
        unused = [position for position, output in outputs if output.role == "unused"]
        return cls(entry.op, spec.signature, reference, spec.reads, unused)

    def used(self, results: Results) -> Results:
        """Drop the placeholders. An output of several values is none, whatever the spec says."""
        return {
            key: value
            for key, value in results.items()
            if key[0] not in self.unused or (value is not None and value.numel() > 1)
        }

    @property
    def is_op(self) -> bool:
        return isinstance(self.op, ops.Op)

    def tensors(self, arguments: Arguments) -> dict[str, Tensor]:
        return {item_name(n, i): tensor for n, i, tensor in self.signature.each_tensor(arguments)}

    def require_values(self, arguments: Arguments) -> None:
        for name, tensor in self.tensors(arguments).items():
            if hasattr(tensor, "placements") or tensor.is_meta:
                what = "a meta tensor" if tensor.is_meta else "a DTensor"
                raise ShardingError(f"'{name}' is {what}. Pass plain, whole tensors with values.")

    def mapped(self, change: harsher_data.Change, arguments: Arguments) -> Arguments:
        kept = {name: arguments[name] for name in (self.reads or "").split() if name in arguments}
        return self.signature.map_tensors(change, arguments) | kept

    def on(self, device: str, arguments: Arguments) -> Arguments:
        return self.mapped(
            lambda t: t.detach().to(device).requires_grad_(t.requires_grad), arguments
        )


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Make a proof repeatable, and leave the caller's random numbers as they were."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(SEED + seed)
        yield


class Sample:
    """Raises `ShardingError` if the call cannot serve. `kind` names the harsher data in it."""

    def __init__(self, under_test: OpUnderTest, arguments: Arguments, kind: str = "") -> None:
        self.under_test, self.arguments, self.kind = under_test, arguments, kind
        self.signature, self.tensors = under_test.signature, under_test.tensors(arguments)
        self.infos = Spec(self.signature, Form(""), reads=under_test.reads).infos(arguments)
        self.bytes = sum(tensor.nbytes for tensor in self.tensors.values())
        self.is_large = self.bytes >= 2**20
        self._harsher: dict[int, Sample | None] = {}
        copies, states = self.signature.map_tensors(fresh, arguments), self._random_states()
        try:
            with torch.no_grad():
                results = results_of(self.signature, copies, under_test.op(**copies))
        except Exception as error:
            raise ShardingError(f"the op raises on the whole sample: {error}") from error
        self.expected = under_test.used(results)
        self.uses_rng = not all(map(torch.equal, states, self._random_states()))
        for name, copy in under_test.tensors(copies).items():
            if name not in self.expected and not is_identical(copy, self.tensors[name]):
                fix = "Declare that in its schema" if under_test.is_op else "Let it work on a copy"
                raise ShardingError(f"the op writes to its input '{name}'. {fix}.")

    @classmethod
    def given(cls, under_test: OpUnderTest, arguments: Arguments) -> Sample:
        """Take a user's call. A constant tensor, such as a weight of ones, would hide a fault."""
        noisy = harsher_data.on_floats(
            lambda t: t + torch.rand(t.shape) if harsher_data.is_constant(t) else t
        )
        sample = cls(under_test, under_test.mapped(partial(harsher_data.changed, noisy), arguments))
        if sample.is_random():
            raise ShardingError(
                "it draws random numbers, or two calls on one sample differ. No split can be "
                "proven for such randomness: leave these calls out of the spec, with when=."
            )
        values = [v for v in sample.expected.values() if isinstance(v, Tensor)]
        if not any(comparable(value).isfinite().any() for value in values):
            raise ShardingError("its outputs hold no finite value to compare. Change the sample.")
        return sample

    @property
    def survives_bad_indices(self) -> bool:
        """On a device, an index out of range ends the process."""
        return all(t.device.type == "cpu" or t.is_floating_point() for t in self.tensors.values())

    def _random_states(self) -> list[Tensor]:
        devices = {t.device for t in self.tensors.values() if t.device.type != "cpu"}
        others = [torch.get_device_module(device).get_rng_state(device) for device in devices]
        return [torch.get_rng_state(), *others]

    def is_random(self) -> bool:
        again = run_whole(self.under_test.op, self.signature, self.arguments)
        return self.uses_rng or not all(
            self.compare_result(key, again[key]).ok for key in self.expected
        )

    def with_arguments(self, arguments: Arguments, kind: str = "") -> Sample | None:
        """Return None if the op refuses them."""
        with caught():
            return Sample(self.under_test, arguments, kind)
        return None

    def scaled(self, names: Collection[str], factor: float) -> Sample | None:
        chosen = {id(self.tensors[name]) for name in names}
        return self.with_arguments(
            self.signature.map_tensors(
                lambda t: (
                    (t.detach() * factor).requires_grad_(t.requires_grad) if id(t) in chosen else t
                ),
                self.arguments,
            )
        )

    @cached_property
    def in_fp32(self) -> Sample:
        """The tolerance of a 16-bit type can hide a wrong rule. Use fp32, if the op takes it."""

        def is_coarse(tensor: Tensor) -> bool:
            return tensor.dtype in (torch.float16, torch.bfloat16)

        if not any(map(is_coarse, self.tensors.values())):
            return self
        wider = self.signature.map_tensors(
            lambda t: t.detach().float().requires_grad_(t.requires_grad) if is_coarse(t) else t,
            self.arguments,
        )
        return self.with_arguments(wider) or self

    def harsher_samples(self) -> Iterator[Sample]:
        """Yield the harsher samples that the op takes. Those of a large sample are never kept."""
        kept = self._harsher
        for n, (kind, change) in enumerate(harsher_data.variants(self.tensors.values())):
            if n in kept:
                sample = kept[n]
            else:
                with seeded(n):
                    arguments = self.under_test.mapped(
                        partial(harsher_data.changed, change), self.arguments
                    )
                pairs = self.under_test.tensors(arguments).values(), self.tensors.values()
                is_new = not all(map(is_identical, *pairs))
                sample = self.with_arguments(arguments, kind) if is_new else None
                if not self.is_large:
                    kept[n] = sample
            if sample:
                yield sample

    def before(self, key: Key | str) -> Tensor | None:
        """Return what a result has replaced, if it is an input that the op writes to."""
        return self.tensors[key] if isinstance(key, str) else None

    def tolerance(self, result: Any) -> float:
        return result_tolerance(result, self.tensors.values())

    def compare_result(
        self, key: Key | str, actual: Any, terms: Tensor | None = None, may_spread: bool = False
    ) -> Difference:
        """Compare a result with the expected one.

        On harsher data, an overflow in the whole call is no verdict. Neither is one in a sum's
        terms, nor with `may_spread` any other, nor what the last bits of the inputs decide.
        """
        wanted, before = self.expected[key], self.before(key)
        rtol = self.tolerance(wanted)
        found = compare(actual, wanted, rtol, None, terms, before)
        if found.ok or found.mismatch or not self.kind:
            return found
        noise = self._noise.get(key, 0.0)
        if not is_inexact(wanted):
            return Difference(0, 0) if noise else found
        unknown = ~comparable(wanted).isfinite()
        if terms is not None or may_spread:
            unknown |= ~comparable(actual).isfinite()
        floor = torch.tensor(8 * noise / rtol, dtype=torch.float64, device="cpu")
        floor = floor if terms is None else floor.maximum(terms)
        mended = torch.where(unknown, comparable(wanted), comparable(actual)).to(wanted)
        return compare(mended, wanted, rtol, None, floor, before)

    @cached_property
    def _noise(self) -> dict[Key | str, float]:
        """How far each result moves when the floats are off in their last bits."""

        def nudge(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point() or tensor.itemsize == 1:
                return tensor
            steps = torch.randint(-2, 3, tensor.shape, device="cpu").to(tensor)
            steps *= torch.finfo(tensor.dtype).eps
            return (tensor.detach() * (1 + steps)).requires_grad_(tensor.requires_grad)

        noise: dict[Key | str, float] = {}
        for seed in range(2):
            with seeded(seed):
                other = self.with_arguments(self.signature.map_tensors(nudge, self.arguments))
            for key, value in other.expected.items() if other else ():
                wanted = self.expected.get(key)
                if isinstance(wanted, Tensor) and wanted.numel() and value.shape == wanted.shape:
                    moved = float(gaps(value, wanted).nan_to_num_(0, 0).max())
                    noise[key] = max(moved, noise.get(key, 0.0))
        return noise
