"""Emulates recipes and compares them, for `emulate`, `compare_recipes` and `fpq eval --train`."""
