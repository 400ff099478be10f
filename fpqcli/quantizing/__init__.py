"""What a quantized model is: its layers' schemes, their bytes, and the checkpoint that holds them."""
