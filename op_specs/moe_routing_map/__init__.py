"""MoE permute and unpermute by a routing map, which marks the experts `e` of each token `t`.

The rows `r` are ordered by expert, then by token. That order is global, so only the hidden dim `h`
splits. `sorted_indices` holds the row of each token's each expert, and -1 for each that it has
fewer than top-k. With `drop_and_pad` it holds the token of each row instead: every expert gets as
many rows, its own tokens first.

`permute.py` and `unpermute.py` are the pages of the two ops, and `rows.py` has what they share.
"""
