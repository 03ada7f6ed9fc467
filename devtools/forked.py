"""torchrun, with ranks that are forked after torch is imported. It takes the same arguments.

The imports are most of what a short run costs, and torchrun makes them once more for each rank.
"""

import atexit
import gc
import os
import runpy
import signal
import sys

gc.disable()

import torch._dynamo  # noqa: E402
import torch.distributed.tensor  # noqa: E402, F401
from torch.distributed import run  # noqa: E402


def rank(options):
    target = options.training_script
    sys.argv = [target, *options.training_script_args]
    sys.path[0] = os.getcwd() if options.module else os.path.dirname(os.path.abspath(target))
    atexit._clear()
    # The handler that a fork inherits from torchrun raises an error, which pytest would catch.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        if options.module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them
        sys.stdout.flush()


if __name__ == "__main__":
    options = run.parse_args(["--start-method", "fork", *sys.argv[1:]])
    if options.training_script == "pytest":
        import pytest  # noqa: F401
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    gc.enable()
    try:
        run.elastic_launch(run.config_from_args(options)[0], rank)(options)
    finally:
        gc.unfreeze()  # or extension modules report leaks at exit
    os._exit(0)  # the ranks have done the work, and to take torch apart costs another second
