"""What to tell a user whose install lacks torch, as the light install does."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

NEEDS_TORCH = "this needs torch, which is not installed. Run: pip install torch"


def lacks_torch(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, is an import that failed for want of torch."""
    while error is not None and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    return error is not None and (error.name or "").split(".")[0] == "torch" and not has_torch()


@contextmanager
def explaining_missing_torch(what: str) -> Iterator[None]:
    """Makes an import of torch that fails in the block say what needed it, and what to do."""
    try:
        yield
    except ModuleNotFoundError as error:
        if not lacks_torch(error):
            raise
        raise ModuleNotFoundError(f"{what}: {NEEDS_TORCH}", name="torch") from None


def has_torch() -> bool:
    """Whether torch is installed. This does not import it."""
    return find_spec("torch") is not None
