"""Works on live torch models: finds their linear layers, and records what those see."""
