"""Quantised matmul: y = (x1 * its scale) @ (x2 * its scale) + bias.

Its page is this folder. Read it in this order:

    spec.py      npu_quant_matmul: the schema, why each dim splits, the spec and its samples
    call.py      which of its calls are valid and covered, its reference and its fake kernel
    operands.py  an operand with its scale, and the five ways in which scales fit operands
    formula.py   the product of two such operands
    chips.py     the chips' limits
    layouts.py   how the chips tell a transposed view, for the limits of all matmuls
    add.py       the two ops that add a product to a weight's gradient in place
    samples.py   random operands, for the samples of all quantised matmuls
"""
