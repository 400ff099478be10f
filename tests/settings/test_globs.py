from fnmatch import fnmatchcase

from hypothesis import given, settings
from hypothesis import strategies as st

from fpqcli.settings.globs import GlobIndex


def joined(*parts):
    return st.lists(st.sampled_from(parts), max_size=5).map("".join)


@settings(max_examples=30)
@given(
    st.lists(joined("a", "abab", "b.ba", "*", "*", "?", "[ab]", "["), min_size=40, max_size=60),
    st.lists(joined("a", "b", "abab", "b.ba", "[", "\n"), min_size=10),
)
def test_the_index_finds_what_fnmatch_finds(patterns, names):
    index = GlobIndex(patterns)
    fits = [[name == p or fnmatchcase(name, p) for p in patterns] for name in names]
    for name, own in zip(names, fits, strict=True):
        assert index.matching(name) == tuple(n for n, fit in enumerate(own) if fit)
    idle = [n for n, own in enumerate(zip(*fits, strict=True)) if not any(own)]
    assert index.unmatched(names) == idle
