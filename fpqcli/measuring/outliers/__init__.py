"""Finds the rows and columns that hold a tensor's outliers, at one step or over many."""
