"""How work tells whoever started it how far it has got."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

#: Called with the number of elements just finished, and the number that there are in all.
Progress = Callable[[int, int], None]
#: Called with the number of elements just finished.
Advance = Callable[[int], None]
#: Starts one stage of a workflow, given a verb and a noun such as "measured" and "elements".
Stages = Callable[[str, str], AbstractContextManager[Progress]]


def silently(verb: str, noun: str) -> AbstractContextManager[Progress]:
    """Starts a stage whose progress is not shown."""
    return nullcontext(lambda count, total: None)
