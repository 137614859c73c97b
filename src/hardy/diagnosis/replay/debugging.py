"""Reproducing a failure once more, under pdb."""

import inspect
import pdb
import sys
from bdb import BdbQuit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from hardy.diagnosis.replay.steps import Steps


@dataclass(frozen=True)
class Case:
    run: Callable[[], object]
    raises: bool
    functions: Sequence[Any]
    """Without an exception to stop at, pdb starts in the first of these that is called."""


def debug(case: Case, steps: Steps) -> None:
    functions = (inspect.unwrap(function) for function in case.functions if function is not None)
    wanted = {getattr(function, "__code__", None) for function in functions}

    def stop_on_entry(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code in wanted:
            sys.setprofile(None)
            pdb.Pdb().set_trace(frame)

    def post_mortem(error: BaseException) -> None:
        if not isinstance(error, BdbQuit):
            pdb.post_mortem(error.__traceback__)

    sys.setprofile(None if case.raises else stop_on_entry)
    try:
        with steps.debugging(post_mortem):
            case.run()
    except Exception as error:
        post_mortem(error)
    finally:
        sys.setprofile(None)
        sys.settrace(None)
