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
_NOT_THE_USERS = (_PACKAGE + os.sep, _TORCH + os.sep, f"{_TORCH}_npu{os.sep}")
_REMEMBERED = 65_536


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


_forward_sites: OrderedDict[int, Site] = OrderedDict()  # by the number of the autograd node


def call_site() -> Site:
    frame = inspect.currentframe()
    node = internals.current_node()
    forward = _forward_sites.get(node._sequence_nr()) if node else None
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        if forward and frame.f_code.co_name == internals.BACKWARD_FRAME:
            return forward
        frame = frame.f_back
    if frame is None:  # on a device, the backward pass has a thread of its own
        return forward or Site("(backward)", 0)
    site = Site(frame.f_code.co_filename, frame.f_lineno)
    if len(_forward_sites) >= _REMEMBERED:
        _forward_sites.popitem(last=False)
    _forward_sites.setdefault(internals.next_node_number() - 1, site)
    return site
