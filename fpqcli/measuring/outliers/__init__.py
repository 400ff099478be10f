"""Finds the rows and columns that hold a tensor's outliers and its error."""
