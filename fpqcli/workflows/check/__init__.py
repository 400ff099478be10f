"""`fpq check`: limits and a baseline, applied to each row of a report."""
