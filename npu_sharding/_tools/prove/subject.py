"""Other names for what `sample_call.py` defines."""

from .sample_call import Sample, Subject, seeded

__all__ = ["Sample", "Subject", "seeded"]
