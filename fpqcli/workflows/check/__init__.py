"""`fpq check` holds each row of a report to limits and to a baseline."""
