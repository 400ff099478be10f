"""Records what a torch model's linear layers see. The only part of fpqcli that imports torch."""

from fpqcli.recording.recorder import capture

__all__ = ["capture"]
