"""Chooses, ranks and reads single blocks, for `--block` and the HTML report."""
