"""Errors that a user can act on. The command prints the message and exits with status 2."""


class FpqError(Exception):
    pass


class FileError(FpqError):
    """Something is wrong with one file."""

    def __init__(self, file: object, problem: str) -> None:
        super().__init__(f"{file}: {problem}")


class TruncatedError(FileError):
    def __init__(self, file: object, detail: str) -> None:
        super().__init__(file, f"the file is truncated: {detail}. Download or copy it again.")


class DamagedError(FileError):
    def __init__(self, file: object, detail: str) -> None:
        super().__init__(file, f"the file is damaged: {detail}. Download or export it again.")


class LimitError(FileError):
    def __init__(self, file: object, what: str, limit: int) -> None:
        super().__init__(file, f"{what} is over the limit of {limit:,}, so it is probably damaged.")
