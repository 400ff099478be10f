"""The layouts in which a quantized checkpoint can be written."""
