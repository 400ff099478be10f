"""Works on live torch models: finds their linear layers, and records what those see."""

from fpqcli.models.recorder import capture

__all__ = ["capture"]
