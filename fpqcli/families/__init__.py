"""What is particular to each family of models.

Every module here but `family` has a list of records named `FAMILIES`, and is found without being
named anywhere. To add a family, add a file.
"""

import importlib
import pkgutil
from dataclasses import fields
from fnmatch import fnmatchcase
from functools import cache

from fpqcli.families.family import Family


@cache
def all_families() -> list[Family]:
    """Every record, in the order of the modules' names."""
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return [row for name in names for row in getattr(importlib.import_module(name), "FAMILIES", ())]


@cache
def family_of(*model_types: str) -> Family:
    """Joins the facts of all the records that match a model's type or that of its text model."""
    matching = [
        row
        for kind in model_types
        for row in all_families()
        if any(fnmatchcase(kind, pattern) for pattern in row.model_types.split())
    ]
    names = [field.name for field in fields(Family)]
    facts = {n: fact for row in matching[::-1] for n in names if (fact := getattr(row, n))}
    for name in ("loaded_by", "refused_by"):
        facts[name] = tuple(engine for row in matching for engine in getattr(row, name))
    return Family(**facts)


def plain_gguf_family(architecture: object) -> Family | None:
    """The family of a GGUF file, if llama.cpp's converter is known to change none of its values."""
    return next((row for row in all_families() if architecture in row.plain_gguf), None)
