"""Recognizes the threads of nn.DataParallel, whose copies of a module share all but its tensors."""

import sys
import threading
from types import FrameType
from typing import Any

from torch.nn.parallel import parallel_apply


def find_replica() -> tuple[int, threading.Thread] | None:
    """The number of the replica that this thread runs, and the thread that waits for it."""
    thread: Any = threading.current_thread()
    worker = getattr(thread, "_target", None)
    if getattr(worker, "__module__", None) != parallel_apply.__module__:
        return None
    frames = sys._current_frames()
    for other in threading.enumerate():
        frame: FrameType | None = frames.get(other.ident or 0)
        while frame:
            if frame.f_code is parallel_apply.__code__ and thread in frame.f_locals.get(
                "threads", ()
            ):
                return thread._args[0], other
            frame = frame.f_back
    return None
