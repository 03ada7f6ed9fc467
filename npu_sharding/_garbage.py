"""Keep Python's garbage collector out of this package's import."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Nearly all that the import allocates stays in use, so a collection would free little.

    Its allocations would also bring on the next full collection, which visits all of torch's
    objects, and takes longer than the import.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # This moves the new objects to the oldest generation, which spares two visits to each.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
