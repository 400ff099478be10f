"""Records what a torch model's linear layers see."""

from fpqcli.models.recorder import capture

__all__ = ["capture"]
