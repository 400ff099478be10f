"""Every command reads the same layer and expert out of a name."""

from pathlib import Path

import pytest

from fpqcli.checkpoints.numbering import expert_number, layer_number
from support.cli import report, saved
from support.tensors import gaussian


@pytest.mark.parametrize(
    ("name", "layer", "expert"),
    [
        ("model.layers.3.mlp.experts.17.w1.weight", 3, 17),
        ("transformer.h.3.attn.c_attn.weight", 3, None),
        ("blk.12.ffn_up_exps.weight", 12, None),
        ("encoder/layer_4/mlp/fc1", 4, None),
        ("decoder.layers.0.mlp.experts.local_experts.5.linear_fc1", 0, 5),
        ("transformer_blocks.7.ff.net.0.proj", 7, None),
        ("mlp.experts.2.w3", None, 2),
        ("lm_head.weight", None, None),
    ],
)
def test_names_of_many_frameworks(name, layer, expert):
    assert (layer_number(name), expert_number(name)) == (layer, expert)


@pytest.mark.parametrize("input_first", [False, True])
def test_the_shapes_of_two_stacks_say_which_axis_has_the_inputs(workdir, input_first):
    stacks = {"gate_up_proj": gaussian(2, 128, 32), "down_proj": gaussian(2, 32, 64)}
    stacks = {f"experts.{n}": (t.mT if input_first else t).contiguous() for n, t in stacks.items()}
    saved("model.safetensors", stacks)
    Path("config.json").write_text('{"model_type": "qwen3_vl_moe"}')
    assert ("input axis is the rows" in str(report("stats", ".")["findings"])) == input_first
