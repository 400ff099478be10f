"""Makes the linear layers of a live model multiply quantized operands, and compares recipes."""
