"""Picks one option for each item, for the least damage within a budget of bytes."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

#: The search is exact unless it has more partial choices than this to keep.
_MAX_STATES = 20_000


class Option(NamedTuple):
    """One choice for an item, or the total of a choice for every item."""

    size: int
    damage: float


class _Upgrade(NamedTuple):
    #: The change in damage for each byte, which is negative.
    slope: float
    item: int
    start: int
    end: int


OptionLists = Sequence[Sequence[Option]]


def frontier(items: OptionLists) -> list[Option]:
    """Totals from the smallest choice to the least damaging, each the best for its size."""
    choice = [_hull(options)[0] for options in items]
    gains = []
    for _, item, start, end in _upgrades(items):
        gains.append(items[item][start].damage - items[item][end].damage)
        choice[item] = end
    # Summed from the small end, so that no damage is the difference of two large ones.
    damages = np.cumsum([_total(items, choice).damage, *gains[::-1]])[::-1]
    sizes = frontier_sizes(items, [[option.size for option in options] for options in items])
    return list(map(Option, sizes, damages.tolist()))


def frontier_sizes(items: OptionLists, sizes: Sequence[Sequence[int]]) -> list[int]:
    """The total at each point of the frontier, by any measure of each option's size."""
    least = sum(
        item_sizes[_hull(options)[0]] for options, item_sizes in zip(items, sizes, strict=True)
    )
    steps = (sizes[item][end] - sizes[item][start] for _, item, start, end in _upgrades(items))
    return list(accumulate(steps, initial=least))


def choose(items: OptionLists, budget: int) -> list[int]:
    """The index of each item's option. The smallest options must fit."""
    choice = [_hull(options)[0] for options in items]
    room, price = budget - _total(items, choice).size, None
    for slope, item, start, end in _upgrades(items):
        cost = items[item][end].size - items[item][start].size
        if cost > room:
            price = -slope if price is None else price
        elif choice[item] == start:
            choice[item], room = end, room - cost
    if price is None:
        return choice
    better = _search(items, budget, price, _total(items, choice).damage)
    return min(choice, better or choice, key=lambda found: _total(items, found)[::-1])


def smallest_within(items: OptionLists, damage: float) -> list[int]:
    """The smallest choice that does at most this damage, or else the least damaging one."""
    points = frontier(items)
    at = next((n for n, point in enumerate(points) if point.damage <= damage), len(points) - 1)
    budgets = range(points[max(0, at - 1)].size, points[at].size + 1)
    found = bisect_left(
        budgets, True, key=lambda size: _total(items, choose(items, size)).damage <= damage
    )
    return choose(items, budgets[min(found, len(budgets) - 1)])


def _search(items: OptionLists, budget: int, price: float, known_damage: float) -> list[int] | None:
    """Dynamic programming over sizes.

    With bytes at the `price` where the greedy choice stopped, each option has a regret: how much
    more it costs than its item's cheapest. The regrets of a better choice add up to less than the
    greedy one's distance from the linear bound, which leaves few choices to follow.
    """
    tables = [np.array(options, np.float64).T for options in items]
    costs = [damage + price * size for size, damage in tables]
    bound = sum(cost.min() for cost in costs) - price * budget
    allowed = known_damage - bound + 1e-9 * (known_damage + price * budget)
    regrets = [cost - cost.min() for cost in costs]
    usable = [np.flatnonzero(regret <= allowed) for regret in regrets]
    still_needed = sum(
        table[0, choices].min() for table, choices in zip(tables, usable, strict=True)
    )

    states, trail = np.zeros((3, 1)), []
    for table, regret, choices in zip(tables, regrets, usable, strict=True):
        still_needed -= table[0, choices].min()
        added = np.vstack([table, regret])[:, choices]
        size, damage, spent = states = (states[:, :, None] + added[:, None, :]).reshape(3, -1)
        kept = np.flatnonzero((size + still_needed <= budget) & (spent <= allowed))
        if not len(kept):
            return None
        kept = kept[np.lexsort((damage[kept], size[kept]))]
        lowest = np.minimum.accumulate(damage[kept])
        kept = kept[np.append(True, lowest[1:] < lowest[:-1])]
        if len(kept) > _MAX_STATES:
            kept = kept[np.argsort(spent[kept], kind="stable")[:_MAX_STATES]]
        states = states[:, kept]
        trail.append(kept.astype(np.int32))

    state, choice = int(states[1].argmin()), []
    for kept, choices in zip(trail[::-1], usable[::-1], strict=True):
        state, option = divmod(int(kept[state]), len(choices))
        choice.append(int(choices[option]))
    return choice[::-1]


def _upgrades(items: OptionLists) -> list[_Upgrade]:
    """The most gain for a byte first."""
    return sorted(
        _Upgrade(_slope(options[start], options[end]), item, start, end)
        for item, options in enumerate(items)
        for start, end in pairwise(_hull(options))
    )


def _hull(options: Sequence[Option]) -> list[int]:
    """The options on the lower convex hull, smallest first."""
    hull: list[int] = []
    for n in sorted(range(len(options)), key=options.__getitem__):
        if hull and options[n].damage >= options[hull[-1]].damage:
            continue
        while len(hull) > 1 and _slope(options[hull[-2]], options[hull[-1]]) >= _slope(
            options[hull[-1]], options[n]
        ):
            hull.pop()
        hull.append(n)
    return hull


def _slope(a: Option, b: Option) -> float:
    return (b.damage - a.damage) / (b.size - a.size)


def _total(items: OptionLists, choice: Sequence[int]) -> Option:
    chosen = [options[n] for options, n in zip(items, choice, strict=True)]
    return Option(sum(o.size for o in chosen), sum(o.damage for o in chosen))
