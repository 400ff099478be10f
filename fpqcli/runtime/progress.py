"""How work tells whoever started it how far it has got."""

from collections.abc import Callable

#: Hears how many elements have just been done, and how many there are in all.
Progress = Callable[[int, int], None]

Advance = Callable[[int], None]
