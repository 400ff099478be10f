"""`fpq lint` names the faults in a quantized checkpoint. docs/lint.md describes each code."""
