"""Writes a report as JSON, CSV, JUnit XML, Markdown or a plan, and blocks as safetensors."""
