"""Fused attention: y = softmax(mask(scale * (q k^T + pse))) v. docs/attention.md has examples.

Its page is this folder. Read it in this order:

    spec.py         the schemas, why each dim splits, the specs, their samples and the derivative
    spec_v2.py      what differs for the v2 ops, which take rope parts
    spec_v3.py      what differs for the v3 ops, which take the documents' ends as tensors
    call.py         what a call's shapes and scalars say
    validity.py     which calls are valid
    formula.py      the reference and the fake kernels
    tiles.py        how the reference divides the scores, so that it never holds them all
    scores.py       what the mask and the bias mean in the reference
    dropout.py      the reference's dropout
    layouts.py      how the tensors and the statistics lie in memory
    shards.py       what a rank runs when the queries are sharded
    pieces.py       how it divides its queries among calls that the chips take
    chips.py        the chips' limits, and where their results are not the reference's
    masked_rows.py  the chips' results for a row that sees no key
"""
