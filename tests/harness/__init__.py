"""Runs trainers on real ranks, forked from a parent that has imported torch, with faults on a schedule."""

from harness.faults import Fault, at, hang, kill, raises, send, sleep
from harness.job import Job, Outcome
from harness.toy import Samples, Toy

__all__ = ["Fault", "Job", "Outcome", "Samples", "Toy", "at", "hang", "kill", "raises", "send", "sleep"]
