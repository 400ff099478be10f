"""Finds each of a model's parameters in a checkpoint, whatever its layout calls them."""

from typing import Any

import numpy as np

from fpq_kernels.internal import Pair, round_up
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.names import Key, key_of
from fpqcli.checkpoints.row_orders import gguf_row_orders, stacks_are_input_first
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, text_config
from fpqcli.engines import roles
from fpqcli.errors import FileError
from fpqcli.families import plain_gguf_family
from fpqcli.models.experts import ExpertsModule
from fpqcli.models.sources import Source


class Placement:
    """Looks up tensors by their names in the model, and remembers which it gave out."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self.checkpoint, self.label, self.used = checkpoint, checkpoint.label, set[TensorInfo]()
        kind = checkpoint.metadata.get("general.architecture")
        if checkpoint.container == "gguf" and not plain_gguf_family(kind):
            raise FileError(self.label, f"fpq cannot undo llama.cpp's changes to {kind}.")
        changes = get_model_conversion_mapping(model)
        renamings = [change for change in changes if not hasattr(change, "operations")]
        operations = (op for change in changes for op in getattr(change, "operations", ()))
        #: Whether the files hold stacked experts the other way round than the model does.
        self.flips_stacks = any(type(op).__name__ == "Transpose" for op in operations)
        self.by_key: dict[Key, TensorInfo] = {}
        for tensor in checkpoint.tensors:
            name = tensor.name
            for renaming in renamings:
                name = renaming.rename_source_key(name)[0]
            self.by_key.setdefault(key_of(tensor.name), tensor)
            self.by_key[key_of(name)] = tensor
        self.prefix = f"{model.base_model_prefix}."

    def find(self, name: str) -> TensorInfo | None:
        """The tensor for a parameter, if there is one. It raises if that cannot be read."""
        keys = key_of(name), key_of(name.removeprefix(self.prefix))
        if tensor := next(filter(None, map(self.by_key.get, keys)), None):
            if tensor.kind == "unsupported" and not tensor.ggml_blocks:
                raise FileError(self.label, f"fpq cannot decode {tensor.name}: {tensor.reason}.")
            self.used.add(tensor)
        return tensor

    def require(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        """The tensor for a parameter, which must exist and have this shape."""
        if (tensor := self.find(name)) is None:
            raise FileError(
                self.label, f"it has no tensor for the model's {name}. Run `fpq lint` on it."
            )
        if tensor.shape not in (shape, tuple(round_up(size, tensor.padded_to) for size in shape)):
            raise self._misfit(tensor, shape)
        return tensor

    def matrix(self, name: str, shape: Pair, input_first: bool = False) -> Source:
        """The source of a weight that is [out, in] once any Conv1D's is transposed."""
        tensor = self._of_floats(self.require(name, shape[::-1] if input_first else shape))
        (order,) = gguf_row_orders(self.checkpoint.metadata, name.split(".")[-2], shape[0])
        rows = None if order is None else np.argsort(order)
        return Source(tensor, tensor.name, shape, 0, input_first, rows)

    def expert(self, stack: ExpertsModule, number: int, role: str, shape: Pair) -> Source:
        """The source of one projection of one expert, which the file may stack or fuse."""
        name = f"{stack.name}.{number}.{role}.weight"
        if self.find(name):
            return self.matrix(name, shape)
        rows, stored = None, shape
        if (tensor := self.find(f"{stack.name}.{role}")) is None and role != "down_proj":
            tensor, stored = self.find(f"{stack.name}.gate_up_proj"), (2 * shape[0], shape[1])
            rows = dict(stack.projections(stored[0]))[role]
        tensor = self._of_floats(tensor or self.require(name, shape))
        count = len(stack.module.down_proj)
        fits = [tensor.shape == (count, *matrix) for matrix in (stored, stored[::-1])]
        if not any(fits):
            raise self._misfit(tensor, (count, *stored))
        is_transposed = fits[1]
        if all(fits):  # Blocks run along the inputs.
            usual = self._is_input_first(stack)
            has_blocks = tensor.copies and not tensor.copies[0].format.is_one_block
            is_transposed = tensor.copies[0].columnwise if has_blocks else usual
        return Source(tensor, name, shape, number, is_transposed, rows)

    def require_all_placed(self) -> None:
        """Raises for a tensor of the text model that nothing was given."""
        config = text_config(self.checkpoint.archive)
        for tensor in self.checkpoint.tensors:
            name = tensor.name
            is_idle = (
                roles.is_draft(name, config) or roles.is_tower(name) or roles.DERIVED.search(name)
            )
            if not (tensor in self.used or tensor.kind == "auxiliary" or is_idle):
                problem = f"the model that config.json describes has no place for {name}"
                raise FileError(self.label, f"{problem}, so its figures would be of another model.")

    def _is_input_first(self, stack: ExpertsModule) -> bool:
        pair = (self.find(f"{stack.name}.{role}") for role in ("gate_up_proj", "down_proj"))
        known = stacks_are_input_first(*((tensor and tensor.shape) or () for tensor in pair))
        return stack.input_first != self.flips_stacks if known is None else known

    def _of_floats(self, tensor: TensorInfo) -> TensorInfo:
        if not (tensor.copies or tensor.ggml_blocks) and tensor.dtype not in HIGH_PRECISION:
            raise FileError(
                self.label, f"{tensor.name} is {tensor.dtype}, with no scale that fpq reads."
            )
        return tensor

    def _misfit(self, tensor: TensorInfo, shape: tuple[int, ...]) -> FileError:
        shapes = f"{list(tensor.shape or ())}, but config.json makes it {list(shape)}"
        return FileError(self.label, f"{tensor.name} is {shapes}.")
