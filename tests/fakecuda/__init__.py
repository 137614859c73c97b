"""Four emulated GPUs for a CPU build of torch: host memory and CPU kernels, under CUDA's rules.

Import this before torch, or start the command with `tests/fakecuda/run`. `fakecuda.state` has the
counters and the switches for faults; `library.State` lists them. docs/gpus.md says what it can show.
"""

import sys
from importlib.machinery import PathFinder

from fakecuda import library


def __getattr__(name):
    if name == "state":
        return library.state()
    raise AttributeError(name)


class _TorchFinder:
    """Waits for `import torch`, so that a process which never needs it starts as fast as ever."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or (spec := PathFinder.find_spec(name)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_with_gpus(module):
            library.load()  # First, because torch looks for CUDA only once.
            execute(module)
            from fakecuda import cuda, nccl

            cuda.install()
            nccl.install()

        spec.loader.exec_module = execute_with_gpus
        return spec


if "torch" in sys.modules:
    raise RuntimeError("fakecuda must be imported before torch. Start the command with tests/fakecuda/run.")
sys.meta_path.insert(0, _TorchFinder())
