"""`python -m npu_sharding`, which is the same as the `npu-sharding` command."""

import sys

from ._tools.cli import main

sys.exit(main())
