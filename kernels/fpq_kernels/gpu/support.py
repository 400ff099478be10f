"""The formats that the Triton kernels take. It imports neither torch nor Triton.

These are lists of what is known to work. A format with any other value of any field, a new field
included, runs through the reference instead of getting wrong bytes.
"""

from collections.abc import Container, Mapping
from dataclasses import fields
from functools import lru_cache
from typing import Any

from fpq_kernels.elements import E2M1, E2M3, E3M2, E4M3, E5M2, UE5M3
from fpq_kernels.formats import WHOLE, Format

#: The values that each field may have. A field that is left out must have its default.
_Family = Mapping[str, Container[Any]]

_TRAINING: _Family = {
    "rht": (False, True),
    "stochastic": (False, True),
    "hadamard_signs": range(2**16),
}
_MX: _Family = {
    "rule": ("rceil", "floor", "ceil", "even"),
    "element": (E4M3, E5M2, E2M3, E3M2, E2M1),
    "block": ((1, 32), (32, 32)),
    **_TRAINING,
}
_FP8: _Family = {
    "rule": ("fp32", "pow2"),
    "element": (E4M3, E5M2),
    "block": ((WHOLE, WHOLE), (1, WHOLE), (1, 128), (128, 128)),
}
_NVFP4: _Family = {
    "rule": ("two_level",),
    "element": (E2M1,),
    "block": ((1, 16), (1, 32), (16, 16)),
    "scale_max": (256.0, 448.0),
}
_UE5M3: _Family = {**_NVFP4, "scale_element": (UE5M3,), "scale_max": (UE5M3.max,)}
_FAMILIES: tuple[_Family, ...] = (
    _MX,
    _FP8,
    {**_NVFP4, **_TRAINING},
    {**_UE5M3, **_TRAINING},
    {**_UE5M3, "row_scaled": (True,), "block": ((1, 16), (1, 32))},
    {**_NVFP4, "four_over_six": ("", "mae", "mse"), "block": ((16, 16),)},
    {**_NVFP4, "search": (True,), "block": ((1, 16),)},
    {"rule": ("rceil",), "element": (E2M1,), "block": ((1, 32),), "search": (True,)},
    {
        **_NVFP4,
        "four_over_six": ("", "mae", "mse"),
        "row_scaled": (False, True),
        "block": ((1, 16), (1, 32)),
    },
)


@lru_cache(maxsize=256)
def has_kernels(fmt: Format) -> bool:
    """Whether the Triton kernels support this format."""
    settings = {field.name: (getattr(fmt, field.name), field.default) for field in fields(fmt)}
    del settings["name"]
    settings["block"] = (settings.pop("block_rows")[0], settings.pop("block_cols")[0]), None
    return any(
        all(value in family.get(name, (default,)) for name, (value, default) in settings.items())
        for family in _FAMILIES
    )
