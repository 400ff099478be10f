"""The plain records that workflows return and renderers draw: reports, rows and failures."""
