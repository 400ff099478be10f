import random
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fpqcli.workflows.plan.knapsack import Option, choose, frontier

OPTIONS = st.builds(Option, st.integers(1, 40), st.integers(0, 30).map(lambda n: n * 1e-12))
ITEMS = st.lists(st.lists(OPTIONS, min_size=1, max_size=3), min_size=1, max_size=5)


def totals(options):
    return sum(option.size for option in options), sum(option.damage for option in options)


def least_damage(items, budget):
    return min(damage for size, damage in map(totals, product(*items)) if size <= budget)


@settings(max_examples=200)
@given(ITEMS, st.integers(0, 80))
def test_the_choice_is_as_good_as_brute_force(items, slack):
    budget = sum(min(options).size for options in items) + slack
    size, damage = totals([own[n] for own, n in zip(items, choose(items, budget), strict=True)])
    assert size <= budget
    assert damage == pytest.approx(least_damage(items, budget), rel=1e-9, abs=0)


@given(ITEMS)
def test_each_point_of_the_frontier_is_the_best_for_its_size(items):
    points = frontier(items)
    assert points[0].size == sum(min(options).size for options in items)
    assert all(a.size < b.size and a.damage > b.damage for a, b in pairwise(points))
    for size, damage in [*points, (10**9, points[-1].damage)]:
        assert damage == pytest.approx(least_damage(items, size), rel=1e-9, abs=0)


def test_hundreds_of_layers_match_a_table_of_every_size():
    draw = random.Random(0)
    sizes = [(draw.randint(5, 40), draw.lognormvariate(0, 1)) for _ in range(400)]
    items = [
        [Option(n, n * d), Option(2 * n - 1, n * d / 12), Option(4 * n, 0.0)] for n, d in sizes
    ]
    budget = sum(n for n, _ in sizes) * 3 // 2
    table = np.zeros(budget + 1)
    for options in items:
        table = np.min([np.append([np.inf] * n, table[:-n] + d) for n, d in options], axis=0)
    size, damage = totals([own[n] for own, n in zip(items, choose(items, budget), strict=True)])
    assert size <= budget
    assert damage == pytest.approx(table[-1], rel=1e-9)
