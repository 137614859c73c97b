"""Python imports this as it starts. It imports `fakecuda`, without putting the other tests on the path."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_spec = spec_from_file_location("fakecuda", Path(__file__).parents[1] / "__init__.py")
sys.modules["fakecuda"] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["fakecuda"])
