"""Expands `~` in paths, which a shell leaves alone after `=`, in quotes and in a file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

#: The fields of requests that hold a path as a string, since it may also be a name on the Hub.
_LOCATIONS = ("path", "others", "reference", "baseline", "model", "a", "b", "calibrate")


def expanded(path: str | os.PathLike[str]) -> Path:
    """Returns the path with `~` or `~user` expanded. If there is no such user it is left alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser would raise)


def with_expanded_paths(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of a request, with `~` expanded in each one that is a path."""

    def converted(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [converted(name, item) for item in value]
        if isinstance(value, str) and name in _LOCATIONS and value.startswith("~"):
            return str(expanded(value))
        return expanded(value) if isinstance(value, Path) else value

    return {name: converted(name, value) for name, value in fields.items()}
