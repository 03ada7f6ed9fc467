"""Sparse attention for one query at a time, in plain PyTorch. Tensors are BSND or TND.

`sequences` lists, for each, the flat rows of its queries and of its keys, as ranges.
"""

from itertools import pairwise, takewhile

import torch


def sequences_of(query, key, query_lengths=None, key_lengths=None):
    if query.ndim == 3:
        sides = [
            [range(*pair) for pair in pairwise([0, *ends])] for ends in (query_lengths, key_lengths)
        ]
    else:
        sides = []
        for tensor, lengths in ((query, query_lengths), (key, key_lengths)):
            batch, size = tensor.shape[:2]
            lengths = lengths or [size] * batch
            sides.append([range(b * size, b * size + lengths[b]) for b in range(batch)])
    return list(zip(*sides, strict=True))


def each_query(sequences, is_causal):
    """Yield its row, and the rows of the keys that it may see."""
    for queries, keys in sequences:
        for i, row in enumerate(queries):
            seen = max(i + 1 + len(keys) - len(queries), 0)
            yield row, keys[:seen] if is_causal else keys


def rows(tensor, dims=2):
    return tensor.flatten(0, -dims - 1)


def chosen(indices, row, visible, block=1):
    """Return the slots of a query's chosen keys, and those keys' rows."""
    listed = takewhile(lambda index: index != -1, rows(indices)[row, 0].tolist())
    positions = [index * block + offset for index in listed for offset in range(block)]
    slots = [slot for slot, position in enumerate(positions) if position < len(visible)]
    return slots, [visible[positions[slot]] for slot in slots]


def scores(query, key, weights, row, keys):
    products = rows(query)[row] @ rows(key)[keys, 0].T
    return (rows(weights, 1)[row, :, None] * products.relu()).sum(0)


def indexer(query, key, weights, sequences, count, is_causal=True):
    """Return the indices, and the scores with 0 in the unused slots."""
    indices = torch.full((len(rows(query)), count), -1, dtype=torch.int32)
    values = query.new_zeros(indices.shape) + 0 * (query.sum() + key.sum() + weights.sum())
    for row, visible in each_query(sequences, is_causal):
        own = scores(query, key, weights, row, list(visible))
        best = sorted(range(len(visible)), key=(-own).tolist().__getitem__)[:count]
        indices[row, : len(best)] = torch.tensor(best)
        values[row, : len(best)] = own[best]
    shape = *query.shape[:-2], 1, count
    return indices.view(shape), values.view(shape)


def logits(query, key, row, keys, scale):
    return scale * rows(query)[row] @ rows(key)[keys, 0].T


def attention(query, key, value, indices, sequences, scale, is_causal=True, block=1, sinks=None):
    """`query` and `key` include their rope parts. Return y, and each row's and head's logsumexp."""
    y = value.new_zeros(*rows(query).shape[:2], value.shape[-1])
    y = y + 0 * (query.sum() + key.sum() + value.sum())
    sinks = torch.full(y.shape[1:2], -torch.inf) if sinks is None else sinks
    totals = sinks.expand(y.shape[:2]).to(y).clone()
    for row, visible in each_query(sequences, is_causal):
        _, keys = chosen(indices, row, visible, block)
        if keys:
            own = torch.cat((logits(query, key, row, keys, scale), sinks[:, None]), 1)
            y[row] = own.softmax(1)[:, :-1] @ rows(value)[keys, 0]
            totals[row] = own.logsumexp(1)
    return y.view(*query.shape[:-1], -1), totals.view(query.shape[:-1])


def kl_loss(query, key, query_index, key_index, weights, indices, sequences, scale):
    loss = 0
    for row, visible in each_query(sequences, is_causal=True):
        _, keys = chosen(indices, row, visible)
        target = logits(query, key, row, keys, scale).softmax(1).mean(0).detach()
        predicted = scores(query_index, key_index, weights, row, keys).log_softmax(0)
        loss = loss + torch.nn.functional.kl_div(predicted, target, reduction="sum")
    return loss
