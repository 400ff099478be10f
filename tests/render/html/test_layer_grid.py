import pytest

from fpqcli.render.html.layer_grid import layer_grid


def places(names, max_layers=99, max_projections=99):
    grid = layer_grid(names, max_layers, max_projections)
    return [(grid.layers[x], grid.projections[y]) for x, y in map(grid.cells.get, names)]


@pytest.mark.parametrize(
    ("pattern", "projection"),
    [
        ("model.layers.{}.self_attn.q_proj.weight", "self_attn.q_proj"),
        ("model.layers.{}.mlp.experts.17.w1.weight", "mlp.experts.*.w1"),
        ("h.{}.attn.c_attn.weight", "attn.c_attn"),
        ("blk.{}.ffn_up.weight", "ffn_up"),
        ("params/layer_{}/mlp/kernel", "mlp/kernel"),
        ("down_blocks.1.attentions.0.transformer_blocks.{}.attn1.to_q.weight", "attn1.to_q"),
    ],
)
def test_the_layer_number_is_found_in_each_style_of_name(pattern, projection):
    names = [pattern.format(n) for n in (10, 2)]
    assert places(names) == [("10", projection), ("2", projection)]
    assert layer_grid(names, 99, 99).layers == ["2", "10"]


def test_layers_of_different_stacks_stay_apart_and_the_rest_come_last():
    names = ["embed.weight", "encoder.layers.0.fc.weight", "decoder.layers.0.fc.weight"]
    assert places(names) == [
        ("other", "embed"),
        ("encoder.layers.0", "fc"),
        ("decoder.layers.0", "fc"),
    ]
    assert layer_grid(names, 99, 99).projections == ["fc", "embed"]
    assert not layer_grid(names[:1], 99, 99).has_layers


def test_too_many_layers_are_joined_with_their_neighbours():
    found = places([f"layers.{n}.fc" for n in range(5)], max_layers=3)
    assert [layer for layer, _ in found] == ["0 to 1", "0 to 1", "2 to 3", "2 to 3", "4"]


def test_too_many_projections_lose_their_numbers_and_then_the_rarest_are_joined():
    names = [f"layers.0.{rest}" for rest in ("head1", "head2", "a", "b", "c")]
    assert [rest for _, rest in places(names, 9, 4)] == ["head*", "head*", "a", "b", "c"]
    assert [rest for _, rest in places(names, 9, 2)] == ["head*"] * 2 + ["(the rest)"] * 3
