"""The device guard, which torch's C++ code asks for the device's type, and errors that cross it.

When Python code raises in a backward pass, autograd restores its stream while that error is still
pending. That calls `type_`, and a call into Python that returns with an error pending would abort
the process. So `type_` takes the error, and `run_backward` raises it again.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from . import internals
from .internals import DEVICE_TYPE

if TYPE_CHECKING:
    Base = object
else:
    Base = internals.DeviceGuard

T = TypeVar("T")

#: After any function of Python's C API, ctypes raises the error that is pending.
_raise_pending_error = ctypes.PYFUNCTYPE(None)(("PyErr_Occurred", ctypes.pythonapi))
_taken = threading.local()


class DeviceGuard(Base):
    def type_(self) -> object:
        try:
            _raise_pending_error()
        except BaseException as error:
            _taken.error = error
        return DEVICE_TYPE


def run_backward(run: Callable[[], T]) -> T:
    """Run autograd's engine, and raise the error that the guard has taken from it."""
    try:
        return run()
    except SystemError:  # the engine failed, and had no error to show
        error = vars(_taken).pop("error", None)
        if error is None:
            raise
    raise error
