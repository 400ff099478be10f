"""Matches tensor names against globs, in which * crosses dots. A name always matches itself."""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache

#: With more globs than this, looking up a name's pieces is quicker than trying every glob.
_FEW = 16
_PIECE = 4
_WILDCARD = re.compile(r"[*?]|\[.*")


def matches(pattern: str, name: str) -> bool:
    """Whether a name fits one glob."""
    return pattern in ("*", name) or _test_of(pattern)(name)


class GlobIndex:
    """Finds the patterns that a name fits, in a time that hardly grows with their number.

    Each glob is filed under the rarest short piece of its literal text, which a name must contain.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = patterns
        self._by_name, self._by_piece = defaultdict(list), defaultdict(list)
        self._always: list[int] = []
        self._found: dict[str, tuple[int, ...]] = {}
        literals = {n: _WILDCARD.split(p) for n, p in enumerate(patterns) if _WILDCARD.search(p)}
        pieces = {n: {p for text in texts for p in _pieces(text)} for n, texts in literals.items()}
        counts = Counter(piece for texts in pieces.values() for piece in texts)
        for n, pattern in enumerate(patterns):
            self._by_name[pattern].append(n)
            if n in literals and pieces[n] and len(literals) > _FEW:
                rarest = min(pieces[n], key=lambda piece: (counts[piece], piece))
                self._by_piece[rarest].append((n, max(literals[n], key=len)))
            elif n in literals:
                self._always.append(n)

    def matching(self, name: str) -> tuple[int, ...]:
        """The places of the patterns that a name fits, in order."""
        if (found := self._found.get(name)) is None:
            found = self._found[name] = self._look_up(name)
        return found

    def unmatched(self, names: Iterable[str]) -> list[int]:
        """The places of the patterns that none of the names fits."""
        used = {n for name in names for n in self.matching(name)} if self.patterns else set()
        return [n for n in range(len(self.patterns)) if n not in used]

    def _look_up(self, name: str) -> tuple[int, ...]:
        tried = self._always
        if self._by_piece:
            filed = (self._by_piece[piece] for piece in self._by_piece.keys() & _pieces(name))
            tried = tried + [n for entries in filed for n, literal in entries if literal in name]
        found = [n for n in tried if matches(self.patterns[n], name)]
        found += self._by_name.get(name, ())
        return tuple(sorted(set(found)) if len(found) > 1 else found)


def _pieces(text: str) -> list[str]:
    return [text[start : start + _PIECE] for start in range(len(text) - _PIECE + 1)]


@cache
def _test_of(pattern: str) -> Callable[[str], bool]:
    """Most globs have only stars, and searching for their text is quicker than compiling it."""
    if "?" in pattern or "[" in pattern or "*" not in pattern:
        compiled = re.compile(fnmatch.translate(pattern))
        return lambda name: compiled.match(name) is not None
    first, *middle, last = pattern.split("*")

    def fits(name: str) -> bool:
        start, stop = len(first), len(name) - len(last)
        if start > stop or not (name.startswith(first) and name.endswith(last)):
            return False
        for text in middle:
            if (found := name.find(text, start, stop)) < 0:
                return False
            start = found + len(text)
        return True

    return fits
