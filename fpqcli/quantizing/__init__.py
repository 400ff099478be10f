"""What a quantized model is: the schemes of its layers, their bytes, and its checkpoint."""
