"""Acoustic echo cancellation of a live stream or a recording.

`loop` defines the processing of one block and is the entry point for reading; `config` holds the
tuning.
"""

from tapwise.tasks.echo.canceller import EchoCanceller
from tapwise.tasks.echo.recording import EchoCancellation, cancel_echo

__all__ = ["EchoCancellation", "EchoCanceller", "cancel_echo"]
