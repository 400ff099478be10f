"""`fpqcli.watch` measures the tensors of a training job while it runs."""
