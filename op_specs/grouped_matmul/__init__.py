"""Grouped matmul: y_i = x_i @ weight_i + bias_i for each group i.

Its page is this folder. Read it in this order:

    spec.py        the schemas, why each dim splits, the specs and their samples
    call.py        what a call's shapes and scalars say, and which calls are valid
    formula.py     the reference and the fake kernel
    derivative.py  the derivative, which torch_npu lacks
    chips.py       the chips' limits, and what they leave unwritten

Quantised calls have three more files, which build on the page of `quant_matmul`:

    quantised.py        how the scales fit the operands, and the product of each group
    quantised_cases.py  their cases of the spec, and their samples
    quantised_chips.py  the chips' limits
"""
