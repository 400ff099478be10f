"""Builds a model's modules from its configuration, with no memory for any parameter."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fpqcli.engines.roles import is_tower
from fpqcli.errors import FileError
from fpqcli.models.job import first_line
from fpqcli.models.language_model import quietly, transformers

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")


class AbsentWeight(torch.Tensor):
    """Has a weight's shape and dtype, and refuses arithmetic, which a meta tensor does not."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if isinstance(result, (torch.Tensor, tuple)) and not isinstance(result, torch.Size):
            raise RuntimeError("it uses a linear layer's weight outside that layer")
        return result


def build_skeleton(config: dict[str, Any], label: str, dtype: torch.dtype, device: str) -> Any:
    """Only classes that are part of transformers are used, so no code of the model's own runs."""
    kind, config = config.get("model_type"), json.loads(json.dumps(config), object_hook=_untagged)
    if not isinstance(kind, str):
        raise FileError(label, "it has no config.json with a model_type. Pass a model's folder.")
    if kind not in transformers.CONFIG_MAPPING:
        problem = f"transformers {transformers.__version__} has no architecture {kind!r}"
        raise FileError(label, f"{problem}, and fpq never runs a model's own code.")
    for settings in (config, config.get("text_config") or {}):
        for key in (*_QUANTIZATION_KEYS, "auto_map", "dtype", "torch_dtype"):
            settings.pop(key, None)
    try:
        with quietly(), torch.device("meta"):
            parsed = transformers.CONFIG_MAPPING[kind].from_dict(config)
            model = _auto_class(parsed, label).from_config(
                parsed, dtype=dtype, trust_remote_code=False
            )
    except FileError:
        raise
    except Exception as error:  # Each architecture checks its configuration in its own way.
        raise FileError(
            label, f"cannot build it from config.json ({first_line(error)})."
        ) from error
    _compute_buffers(model, model, "", label, device)
    return model.eval().requires_grad_(False)


def decoder_and_blocks(model: Any, label: str) -> tuple[Any, nn.ModuleList]:
    """The innermost model that holds the embedding, and its transformer blocks."""
    table, count = (
        model.get_input_embeddings(),
        getattr(model.config.get_text_config(), "num_hidden_layers", 0),
    )
    inner = (m for m in model.modules() if isinstance(m, transformers.PreTrainedModel))
    *_, decoder = (m for m in inner if table in m.modules())
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    if not lists or decoder is model or model.get_output_embeddings() is None:
        raise FileError(
            label, f"fpq cannot find the blocks and the head of {type(model).__name__}."
        )
    return decoder, next((blocks for blocks in lists if len(blocks) == count), lists[0])


def stored_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A module's own parameters, and those of its buffers that a checkpoint holds."""
    yield from module.named_parameters(recurse=False)
    unsaved = module._non_persistent_buffers_set
    yield from (
        (n, buffer) for n, buffer in module.named_buffers(recurse=False) if n not in unsaved
    )


def _untagged(table: dict[str, Any]) -> Any:
    """transformers saves infinity as an object, since JSON has no such number."""
    is_tagged = table in ({"__float__": word} for word in ("Infinity", "-Infinity", "NaN"))
    return float(table["__float__"]) if is_tagged else table


def _auto_class(config: Any, label: str) -> Any:
    names = " ".join(config.architectures or ())
    has_towers = config.get_text_config() is not config
    if has_towers and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        is_decoder, auto = not config.is_encoder_decoder, transformers.AutoModelForImageTextToText
    else:
        is_encoder = config.is_encoder_decoder or not getattr(config, "is_decoder", True)
        is_decoder = "CausalLM" in names or "LMHead" in names or not is_encoder
        is_decoder &= type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto = transformers.AutoModelForCausalLM
    if not is_decoder:
        raise FileError(label, f"{config.model_type} is not a causal language model.")
    return auto


def _compute_buffers(module: Any, owner: Any, name: str, label: str, device: str) -> None:
    """Has the model work out the buffers that no file holds, such as the rotary frequencies."""
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    candidates = [
        key for key in module._non_persistent_buffers_set if module._buffers.get(key) is not None
    ]
    for key in candidates:
        buffer = module._buffers[key]
        unset = torch.nan if buffer.is_floating_point() else 0
        module._buffers[key] = torch.full_like(buffer, unset, device=device)
    if candidates:
        owner._init_weights(module)
    for key in (key for key in candidates if module._buffers[key].isnan().any()):
        raise FileError(label, f"transformers gives no value for the buffer {name}{key}.")
    for word, child in module.named_children():
        if not is_tower(f"{name}{word}."):
            _compute_buffers(child, owner, f"{name}{word}.", label, device)
