"""Records what a torch model's linear layers see."""

from fpqcli.recording.recorder import capture

__all__ = ["capture"]
