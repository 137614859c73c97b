"""The few things that nearly every part of a running job needs. Anything else is passed by name."""

from dataclasses import dataclass

import torch

from hardy.config.settings import Settings
from hardy.distributed.activity import Activity
from hardy.distributed.peers import Peers
from hardy.distributed.signals import StopRequests
from hardy.progress import Progress
from hardy.reporting.recorder import Recorder


@dataclass(frozen=True)
class RunContext:
    settings: Settings
    device: torch.device
    peers: Peers
    progress: Progress
    activity: Activity
    stops: StopRequests
    recorder: Recorder
