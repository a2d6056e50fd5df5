"""The role of this process in a distributed run, for code that must not import torch."""

import sys


def is_main_process() -> bool:
    """Return detectron2's `comm.is_main_process()`. A distributed run has imported `comm`."""
    comm = sys.modules.get("detectron2.utils.comm")
    return comm is None or comm.is_main_process()
