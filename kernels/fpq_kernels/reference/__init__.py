"""Every format in plain torch, on any device: the specification that the other back ends follow.

Each `*`, `/` and `+` on fp32 tensors here is one rounded operation, and their order matters.
"""
