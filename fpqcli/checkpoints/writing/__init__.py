"""Writes safetensors files a piece at a time, and the other files of a model's folder."""
