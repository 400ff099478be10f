"""Draws a report: `terminal/` on the screen, `files/` and `html/` in output files."""
