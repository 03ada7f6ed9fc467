"""Sparse attention, as in DeepSeek-V3.2. docs/sparse_attention.md has examples.

An indexer chooses some keys for each query, attention looks at just those, and a loss trains the
indexer. There is one key head. Its page is this folder. Read it in this order:

    indexer.py  the lightning indexer and its backward op: schemas, specs, samples and derivative
    flash.py    the same for sparse flash attention
    kl_loss.py  the same for the indexer's loss
    call.py     what a call's shapes and scalars say, and which calls are valid
    formula.py  the references and the fake kernels
    shards.py   what a rank runs when the queries are sharded
    chips.py    the chips' limits
"""
