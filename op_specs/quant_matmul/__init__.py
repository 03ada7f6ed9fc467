"""Quantised matmul: y = (x1 * its scale) @ (x2 * its scale) + bias.

Its page is this folder. Read it in this order:

    spec.py   npu_quant_matmul: the schema, why each dim splits, the spec and its samples
    call.py   which of its calls are valid and covered, its reference and its fake kernel
    chips.py  the chips' limits
    add.py    the two ops that add a product to a weight's gradient in place

The other files serve every quantised matmul, grouped or not:

    operands.py        an operand with its scale, and the five ways in which scales fit operands
    formula.py         the product of two such operands
    operand_limits.py  what the chips ask of them
    samples.py         random operands
"""
