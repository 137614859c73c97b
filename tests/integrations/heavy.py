"""What the second fork server imports. The test process itself never loads Lightning."""

import gc
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import harness.rank  # noqa: F401
import hydra  # noqa: F401
import lightning_digits  # noqa: F401
import population  # noqa: F401
import torch.utils.tensorboard  # noqa: F401
from tensorboard.backend.event_processing import plugin_event_accumulator  # noqa: F401

gc.freeze()
