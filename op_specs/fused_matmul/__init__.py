"""Matmuls that run a collective in the same kernel, among the ranks that `hcom` names.

    the gathers     y = all_gather(input) @ x2 + bias, joined by rows
    the scatters    y = reduce_scatter(input @ x2 + bias), split by rows
    the all-reduce  y = all_reduce(x1 @ x2 + bias + x3)

Those are one rank's tensors. On DTensors each op is the matmul of the whole tensors, and adds its
bias once. Their page is this folder. Read it in this order:

    spec.py     the schemas, why each dim splits, and the specs
    call.py     what a call's shapes and scalars say, and which calls are valid
    samples.py  a call for each case
    formula.py  the references, which communicate, and the fake kernels
    chips.py    the chips' limits
"""
