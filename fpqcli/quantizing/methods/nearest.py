"""Rounds each weight as its format's name says, with no regard to its inputs."""

from fpqcli.quantizing.methods.method import Method

METHOD = Method(name="nearest")
