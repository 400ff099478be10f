"""Linear layers as wholes: the error of their outputs, a format for each, and their export."""
