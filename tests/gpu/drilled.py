"""The script that `make gpu-check` drills, on two ranks."""

import os

from gpu.tools import Plain
from harness.job import share_gpus
from harness.toy import DEFAULTS

if __name__ == "__main__":
    os.environ.update(share_gpus(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])))
    Plain(DEFAULTS | {"trainer": {"max_epochs": 3, "accelerator": "cuda", "precision": "bf16-mixed"}}).fit()
