from importlib.util import find_spec

# Only the environment of `./dev test-trainers` has the trainers.
if find_spec("torchtitan_npu") is None:
    collect_ignore_glob = ["test_*.py"]
