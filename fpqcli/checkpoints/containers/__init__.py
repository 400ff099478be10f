"""Reads files as named arrays, with a module for each type of file. Input is checked here."""
