"""Errors that a user can act on. The command prints the message and exits with status 2."""

from collections.abc import Iterator
from contextlib import contextmanager


class FpqError(Exception):
    """fpq could not do what was asked. The message names the cause and, if it can, the cure."""

    def __reduce__(self) -> tuple[object, ...]:
        """Subclasses take other arguments than the message, which is all that crosses processes."""
        return FpqError, (str(self),)


class FileError(FpqError):
    """Something is wrong with one file."""

    def __init__(self, file: object, problem: str) -> None:
        super().__init__(f"{file}: {problem}")


class TruncatedError(FileError):
    """A file ends before the data that its header describes."""

    def __init__(self, file: object, detail: str) -> None:
        super().__init__(file, f"the file is truncated: {detail}. Download or copy it again.")


class DamagedError(FileError):
    """A file's contents contradict its format."""

    def __init__(self, file: object, detail: str) -> None:
        super().__init__(file, f"the file is damaged: {detail}. Download or export it again.")


class MissingShardError(FileError):
    """An index or a numbered set of files needs a shard that is not there."""

    def __init__(self, named_by: object, shard: object) -> None:
        super().__init__(named_by, f"its shard {shard} is missing. Download or copy it too.")


class LimitError(FileError):
    """A file claims more of something than fpq will read, which no sound file does."""

    def __init__(self, file: object, what: str, limit: int) -> None:
        super().__init__(file, f"{what} is over the limit of {limit:,}, so it is probably damaged.")


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turns an OSError in the block into a FileError that says `path` cannot be written."""
    try:
        yield
    except OSError as error:
        raise FileError(path, f"cannot write it ({error.strerror or error}).") from error


def require_count(name: str, value: object, least: int) -> None:
    """Raises unless an argument is a whole number of at least `least`."""
    if type(value) is not int or value < least:
        raise FpqError(f"{name} must be a whole number that is {least} or more, not {value!r}.")
