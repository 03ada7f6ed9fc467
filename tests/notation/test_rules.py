import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_sharding import check, spec


@torch.library.custom_op("tests::contract", mutates_args=())
def contract(a: torch.Tensor, b: torch.Tensor, equation: str) -> torch.Tensor:
    return torch.einsum(equation, a, b).clone()


subscripts = st.lists(st.sampled_from("ijk"), unique=True, min_size=1)


@settings(max_examples=25)
@given(subscripts, subscripts, st.data())
def test_rules_of_any_einsum_hold_and_are_complete(a, b, data):
    dims = sorted({*a, *b})
    out = data.draw(st.lists(st.sampled_from(dims), unique=True))
    summed = " ".join(dim for dim in dims if dim not in out)
    pattern = f"a: {' '.join(a)}, b: {' '.join(b)} -> y: {' '.join(out)}" + (
        summed and f" | sum {summed}"
    )
    spec(contract, pattern, split=" ".join(dims), linear=["a", "b"])
    tensors = [
        torch.rand([{"i": 3, "j": 4, "k": 2}[d] for d in t], dtype=torch.float64) for t in (a, b)
    ]
    report = check(contract, *tensors, f"{''.join(a)},{''.join(b)}->{''.join(out)}")
    assert report.ok, report
    assert report.advice == []
