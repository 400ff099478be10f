"""Runs a Hugging Face causal language model over text, with the next-token loss."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fpqcli.engines.roles import is_head
from fpqcli.errors import FileError, FpqError
from fpqcli.models.job import chosen_device, has_fast_bfloat16
from fpqcli.models.linear_layers import find_layers
from fpqcli.models.recorder import recording
from fpqcli.models.steps import Sampling
from fpqcli.models.text.corpus import Corpus
from fpqcli.models.text.sequences import ABSENT, Ids, sequences
from fpqcli.runtime.paths import expanded

try:
    import transformers as transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as _CAUSAL
except ImportError:
    raise FpqError("running a model needs transformers. Run: pip install transformers") from None


@dataclass(frozen=True)
class Calibration:
    """The text to run, how it is cut into sequences, and which layers and tokens are kept."""

    text: Corpus
    steps: int
    length: int
    max_tokens: int
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()


def capture_model(
    location: str,
    folder: Path,
    wanted: Calibration,
    device: str,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> tuple[int, int]:
    """Records a dump in `folder`. Returns how many sequences ran, and the tokens in each."""
    device = chosen_device(device)
    with loading(location) as load:
        kind = load(transformers.PreTrainedConfig, "get_config_dict")[0].get("model_type")
        if kind is None or (kind in transformers.CONFIG_MAPPING and kind not in _CAUSAL):
            advice = "Record any other torch model in Python, with fpqcli.capture(model, DIR)."
            raise FileError(location, f"this is not a causal language model. {advice}")
        config = load(transformers.AutoConfig)
        if getattr(config, "quantization_config", None):
            raise FileError(location, "this model is already quantized. Capture its original.")
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        length = min(wanted.length, limit or wanted.length)
        batches = sequences(load(transformers.AutoTokenizer), wanted.text, wanted.steps, length)
        is_narrow = getattr(config, "dtype", None) in (torch.bfloat16, torch.float16)
        dtype = torch.bfloat16 if is_narrow and has_fast_bfloat16(device) else torch.float32
    model = whole_model(location, dtype)
    # Gradients are wanted for the layers' outputs only, which spares the weights' memory and time.
    model.enable_input_require_grads()
    # The head's gradient is as wide as the vocabulary, and the head is seldom quantized.
    named = any("head" in pattern or is_head(pattern) for pattern in wanted.include)
    exclude = [*wanted.exclude, *(n for n in find_layers(model).names if is_head(n) and not named)]
    layers = find_layers(model, wanted.include, exclude)
    sampling = Sampling(1, wanted.max_tokens, torch.bfloat16 if is_narrow else None)
    try:
        model.to(device)
        with recording(model, folder, layers, sampling):
            for row in batches:
                next_token_loss(model, row).backward()
                progress(1, len(batches))
    except torch.OutOfMemoryError:
        advice = "Lower --length, use --device cpu, or use fpqcli.capture on a sharded model."
        raise FpqError(f"{device} ran out of memory. {advice}") from None
    except (RuntimeError, IndexError) as error:
        advice = "Try a lower --length, and check that the tokenizer is this model's."
        raise FileError(location, f"cannot run it ({_reason(error)}). {advice}") from error
    return batches.shape[0], batches.shape[1]


def next_token_loss(model: Any, row: Ids) -> Any:
    """The mean loss on one sequence."""
    tokens = torch.from_numpy(row[row != ABSENT])[None].to(model.device)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def whole_model(location: str, dtype: torch.dtype) -> Any:
    """Loads all of a causal language model, with dropout off and no gradient for any weight."""
    with loading(location) as load:
        model, info = load(transformers.AutoModelForCausalLM, dtype=dtype, output_loading_info=True)
    if missing := sorted(info["missing_keys"]):
        problem = f"it has no weight for {missing[0]}, which would be random"
        raise FileError(location, f"{problem}. Pass a whole causal language model.")
    model.loss_type = getattr(model, "loss_type", None) or "ForCausalLM"  # or GPT-2 warns
    return model.eval().requires_grad_(False)


@contextmanager
def loading(location: str) -> Iterator[Callable[..., Any]]:
    """Yields a function that loads one of transformers' classes from a folder or a hub name."""
    path, revision = expanded(location), None
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for long names)
        raise FileError(location, "this is a file. Pass the model's folder, with its config.json.")
    if os.path.isdir(path):  # noqa: PTH112
        name = str(path)
    elif found := re.fullmatch(
        r"(?:hf://(?:models/)?)?(\w[\w.-]*(?:/[\w.-]+)?)(?:@(.+))?", location
    ):
        name, revision = found.groups()
    else:
        raise FileError(location, "this is neither a folder nor a name such as org/model.")

    def load(kind: Any, method: str = "from_pretrained", **options: Any) -> Any:
        return getattr(kind, method)(name, revision=revision, trust_remote_code=False, **options)

    try:
        with quietly():
            yield load
    except (FpqError, MemoryError):
        raise
    except Exception as error:  # each loader and each file format has errors of its own
        if "trust_remote_code" in str(error):
            problem = "it needs code of its own, which fpq never runs"
            raise FileError(location, f"{problem}. Load it yourself for fpqcli.capture.") from error
        advice = "Pass the folder or the hub name of a causal language model."
        raise FileError(location, f"cannot load it ({_reason(error)}). {advice}") from error


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps transformers' warnings off the screen, and its progress bars out of a log."""
    logging: Any = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not os.isatty(2):
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
