"""Declares the records of which a checkpoint with 100,000 tensors needs millions."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """Makes a hashable dataclass with slots, whose fields mypy lets nobody assign to.

    It is not frozen at run time, since a frozen dataclass takes several times as long to build.
    """
    return dataclass(slots=True, unsafe_hash=True)(cls)
