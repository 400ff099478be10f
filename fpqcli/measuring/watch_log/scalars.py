"""Reads the numbers that a job recorded beside its watched steps, such as its loss."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import msgspec

from fpqcli.errors import FileError
from fpqcli.measuring.watch_log.files import scalars_file
from fpqcli.results.rows import Row

_DECODER = msgspec.json.Decoder(dict[str, float | None])


def read_scalars(files: Mapping[int, Path]) -> list[Row]:
    """A row for each `name`, with its `steps` and `values`. `files` are the ranks' logs.

    A step's value is the mean over its ranks and its records. It is None if any is NaN or Inf.
    """
    found: dict[str, dict[int, list[float | None]]] = defaultdict(lambda: defaultdict(list))
    for path in (scalars_file(file.parent, rank) for rank, file in files.items()):
        try:
            for record in _DECODER.decode_lines(path.read_bytes().rpartition(b"\n")[0]):
                step = int(record.pop("step") or 0)
                for name, value in record.items():
                    found[name][step].append(value)
        except FileNotFoundError:
            continue
        except (OSError, ValueError, KeyError) as error:
            raise FileError(
                path, f"cannot read these numbers ({error}). Mend or remove them."
            ) from None
    return [
        {"name": name, "steps": sorted(steps), "values": [_mean(steps[n]) for n in sorted(steps)]}
        for name, steps in found.items()
    ]


def _mean(values: list[float | None]) -> float | None:
    return None if None in values else fmean(value or 0.0 for value in values)
