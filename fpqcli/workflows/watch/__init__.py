"""`fpqcli.watch`. Its request needs no torch, and its workflow does."""
