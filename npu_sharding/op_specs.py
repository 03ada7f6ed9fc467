"""Find the folder op_specs/ in a checkout that has lost the link of this name.

Python prefers a package to a module, so this runs neither beside the link nor once installed.
"""

import importlib.util
import sys
from pathlib import Path
from typing import Any

_init = Path(__file__).parents[1] / "op_specs" / "__init__.py"
_spec: Any = importlib.util.spec_from_file_location(__name__, _init)
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
