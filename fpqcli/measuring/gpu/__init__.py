"""Decides whether a GPU measures the tensors, and feeds it if so."""
