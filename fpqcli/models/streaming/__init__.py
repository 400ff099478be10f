"""Runs a language model from its checkpoint a block at a time, so that it need not fit in memory.

transformers supplies the architecture. Every weight comes from fpq's own readers and decoder.
"""
