"""Groups named arrays into logical tensors, with a module for each exporter.

Each reader takes the arrays that it recognises out of the pool, so files may mix layouts.
"""

from fpqcli.checkpoints.containers.archive import Archive
from fpqcli.checkpoints.layouts import (
    comfyui,
    compressed_tensors,
    deepseek,
    gguf,
    gpt_oss,
    leftovers,
    mistral,
    mlx,
    modelopt,
    ollama,
    sharded_tables,
    torchao,
    transformer_engine,
)
from fpqcli.checkpoints.layouts.pool import Pool
from fpqcli.checkpoints.layouts.rescalings import mark_rescalings
from fpqcli.checkpoints.row_orders import STACK_NAMES, stacks_are_input_first
from fpqcli.checkpoints.tensors import TensorInfo, family_in
from fpqcli.findings import Finding

#: The most specific reader is first. ModelOpt's names are also used by Quark and by many others.
_READERS = (
    transformer_engine.read,
    torchao.read,
    gguf.read,
    mlx.read,
    ollama.read,
    mistral.read,
    gpt_oss.read,
    compressed_tensors.read,
    comfyui.read,
    deepseek.read,
    modelopt.read,
    sharded_tables.read,
    leftovers.read,
)


def read_tensors(
    archive: Archive, scale_layout: str | None, findings: list[Finding]
) -> list[TensorInfo]:
    """Returns an archive's logical tensors. What had to be guessed is added to `findings`."""
    pool = Pool(archive, scale_layout, findings)
    for read in _READERS:
        read(pool)
    quantized = any(
        tensor.kind in ("quantized", "unsupported") and tensor.name not in pool.oddities
        for tensor in pool.tensors
    )
    input_first = _stacks_are_input_first(pool)
    for tensor in pool.tensors:
        tensor.in_quantized_file = quantized
        if tensor.view.parts > 1:
            tensor.input_first = tensor.copies[0].columnwise if tensor.copies else input_first
    mark_rescalings(pool)
    return pool.tensors


def _stacks_are_input_first(pool: Pool) -> bool:
    """The shapes of a block's two plain stacks say so, or else the model's family does."""
    shapes = {t.name: t.shape or () for t in pool.tensors if t.view.parts > 1 and not t.copies}
    if not (shapes and (stacks := family_in(pool.archive).stacks)):
        return False
    gate_up, down = STACK_NAMES[0]
    pairs = ((shape, shapes.get(name.replace(gate_up, down), ())) for name, shape in shapes.items())
    known = (way for pair in pairs if (way := stacks_are_input_first(*pair)) is not None)
    return next(known, stacks.input_first)
