import re
from pathlib import Path

from setuptools import find_packages, setup

INIT = (Path(__file__).parent / "npu_sharding" / "__init__.py").read_text(encoding="utf-8")

setup(
    name="npu_sharding",
    version=re.search(r'__version__ = "(.+)"', INIT)[1],
    description="DTensor support for fused Ascend NPU ops, from declarative specs",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10",
    # op_specs/ is installed as npu_sharding.op_specs only. The link of that name is for mypy and
    # for running from a clone: archives and some checkouts lose it.
    packages=[
        *find_packages(include=["npu_sharding", "npu_sharding.*"], exclude=["*.op_specs*"]),
        *(f"npu_sharding.{name}" for name in find_packages(include=["op_specs", "op_specs.*"])),
    ],
    package_dir={"npu_sharding.op_specs": "op_specs"},
    package_data={"npu_sharding": ["py.typed"], "npu_sharding._stand_in.device": ["*.txt"]},
    install_requires=["torch>=2.7.1", "numpy"],
    extras_require={
        "spmd": ["spmd_types>=0.3.1,<0.4"],
        "test": ["pytest", "expecttest", "hypothesis"],
    },
    entry_points={"console_scripts": ["npu-sharding = npu_sharding._tools.cli:main"]},
)
