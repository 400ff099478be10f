"""The rules of `fpq lint`. Each module is named after the code of the findings that it reports."""
