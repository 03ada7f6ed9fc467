"""The int64 messages in which ranks describe their calls, so that an error raises on all of them.

A message has a fixed size, whatever a rank was passed, so it is always safe to send. The tokens
are not: an all-to-all of sizes that do not match aborts the process, or leaves memory unwritten.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from .._errors import ShardingError

#: A message holds a dtype as its index in this list, which is the same on all ranks.
DTYPES = sorted({item for item in vars(torch).values() if isinstance(item, torch.dtype)}, key=str)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}

#: What a rank received, as [rank of `tp_mesh`][rank of `mesh`][field].
Received = list[list[list[int]]]


def encode(fields: Iterable[Tensor | int], num_messages: int, device: torch.device) -> Tensor:
    """Return [num_messages, fields] in int64. A field has one value, or one for each message.

    The numbers are added to zeros on the device, since a copy from the host would sync with it.
    """
    zeros = torch.zeros(num_messages, dtype=torch.int64, device=device)
    columns = []
    for field in fields:
        columns.append(zeros + (int(field) if isinstance(field, bool) else field))
    return torch.stack(columns, 1)


def by_sender(received: Received) -> dict[str, list[int]]:
    """Return each message under the name that errors give its sender, in the order of the ranks."""
    messages = {}
    for tp_rank, along_mesh in enumerate(received):
        suffix = f" (rank {tp_rank} of 'tp_mesh')" if len(received) > 1 else ""
        for rank, message in enumerate(along_mesh):
            messages[f"rank {rank} of the mesh{suffix}"] = message
    return messages


def bad_call_error(function: str, sender: str, local_error: str) -> ShardingError:
    """Return this rank's own error if it has one, or else one that points to `sender`."""
    text = local_error or f"{sender} passed arguments that do not fit. See its error."
    return ShardingError(f"moe.{function}: {text}")


def check_ranks_agree(function: str, values: Mapping[str, Mapping[str, object]]) -> None:
    """Raise unless all senders have the same values. Each is keyed by its name in the error."""
    (first_sender, expected), *others = values.items()
    for sender, found in others:
        for name in expected:
            if found[name] != expected[name]:
                raise ShardingError(
                    f"moe.{function}: the ranks disagree on {name}: {expected[name]} on "
                    f"{first_sender}, and {found[name]} on {sender}. Make it the same on all, also "
                    "on a rank with nothing to send."
                )
