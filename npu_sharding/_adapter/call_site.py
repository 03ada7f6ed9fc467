"""The user's line that a call comes from. A backward call gets the line of its forward."""

from __future__ import annotations

import inspect
import os
from collections import OrderedDict
from typing import NamedTuple

import torch

from . import internals

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_TORCH = os.path.dirname(torch.__file__)
_LIBRARY_FOLDERS = (_PACKAGE + os.sep, _TORCH + os.sep, f"{_TORCH}_npu{os.sep}")
_MAX_FORWARD_SITES = 65_536


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


_forward_sites: OrderedDict[int, Site] = OrderedDict()  # by the autograd node's sequence number


def call_site() -> Site:
    """Return the innermost line on the stack that is neither torch's nor this package's."""
    frame = inspect.currentframe()
    node = internals.current_node()
    forward_site = _forward_sites.get(node._sequence_nr()) if node else None
    while frame and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        if forward_site and frame.f_code.co_name == internals.BACKWARD_FRAME:
            return forward_site
        frame = frame.f_back
    if frame is None:  # on a device, the backward pass has a thread of its own
        return forward_site or Site("(backward)", 0)
    site = Site(frame.f_code.co_filename, frame.f_lineno)
    if len(_forward_sites) >= _MAX_FORWARD_SITES:
        _forward_sites.popitem(last=False)
    # The op's autograd node, if it has one, is the last that was made.
    _forward_sites.setdefault(internals.next_node_number() - 1, site)
    return site
