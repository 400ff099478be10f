"""The log that `fpqcli.watch` keeps of a training run. docs/watch.md gives its format."""
