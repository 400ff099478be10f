"""The `fpq` command, whole. fpqcli/__main__.py loads only the part that it runs."""

from fpqcli.commands.application import make_app

app = make_app()
