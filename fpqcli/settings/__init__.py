"""What the user configured: fpq.toml, rules for tensors, and limits."""
