"""What the gates share: baselines, and the rules that look at a whole model."""
