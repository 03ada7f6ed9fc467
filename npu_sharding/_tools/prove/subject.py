"""Other names for what `sample_call.py` defines."""

from .sample_call import OpUnderTest as Subject
from .sample_call import Sample, seeded

__all__ = ["Sample", "Subject", "seeded"]
