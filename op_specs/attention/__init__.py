"""Fused attention: y = softmax(mask(scale * (q k^T + pse))) v. docs/attention.md has examples.

Its page is this folder. Read it in this order:

    spec.py     the schemas, why each dim splits, the specs, their samples and the derivative
    spec_v3.py  the same for the v3 ops, which take the documents' ends as tensors
    call.py     what a call's shapes and scalars say, and which calls are valid
    formula.py  the reference and the fake kernels
    scores.py   what the mask and the bias mean in the reference
    dropout.py  the reference's dropout
    shards.py   what a rank runs when the queries are sharded
    pieces.py   how it divides its queries among calls that the chips take
    chips.py    the chips' limits, and where their results are not the reference's
"""
