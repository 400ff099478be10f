"""Bytes to named arrays, a module for each type of file. Each checks its input once, here."""
