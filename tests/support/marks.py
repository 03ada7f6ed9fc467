import pytest


def only_with_full(*values, id=None):
    """Parameters that only `--full` runs. Others of the same test must cover its behaviour."""
    return pytest.param(*values, id=id, marks=pytest.mark.full)
