"""Notices where an optimizer's steps end, in torch and in the frameworks that wrap it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fpqcli.errors import FpqError
from fpqcli.models.nvidia_layers import class_names

#: Tells whether a loss scaler skipped the step. Calling it may wait for the device.
WasSkipped = Callable[[], bool]


def stepping_optimizer(optimizer: Any, stages: Sequence[nn.Module], is_driven: bool) -> Any:
    """The object whose `step` runs once in each step. Of several optimizers, that is the last.

    If `is_driven`, a callback counts the steps, and the optimizer only holds master weights.
    """
    if optimizer is None:
        return None
    if isinstance(optimizer, list | tuple) and optimizer:
        optimizer = optimizer[-1]
    if "DeepSpeedEngine" in class_names(stages[0]):
        optimizer = stages[0].optimizer
    # accelerate and Lightning wrap it, and DeepSpeed's engine steps it only after accumulating.
    while not _is_of_framework(optimizer) and getattr(optimizer, "optimizer", None) not in (
        None,
        optimizer,
    ):
        optimizer = optimizer.optimizer
    if is_driven or _is_of_framework(optimizer):
        return optimizer
    if not hasattr(optimizer, "register_step_post_hook"):
        raise FpqError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}.")
    if any(hasattr(p, "ds_id") or hasattr(p, "_hp_mapping") for p in stages[0].parameters()):
        problem = "DeepSpeed's ZeRO calls this optimizer several times in a step"
        raise FpqError(f"{problem}. Pass the engine as the model, or optimizer=engine.")
    return optimizer


def _is_of_framework(optimizer: Any) -> bool:
    """Megatron's and DeepSpeed's optimizers step their inner ones any number of times."""
    classes, package = class_names(optimizer), type(optimizer).__module__
    is_deepspeeds = package.startswith("deepspeed.runtime.") and "DeepSpeedEngine" not in classes
    return "MegatronOptimizer" in classes or (is_deepspeeds and hasattr(optimizer, "optimizer"))


@contextmanager
def after_each_step(optimizer: Any, ended: Callable[[WasSkipped | bool], None]) -> Iterator[None]:
    """Calls `ended` after each step of a `stepping_optimizer`."""
    if not _is_of_framework(optimizer):
        with optimizer.register_step_post_hook(lambda *_: ended(_skip_of(optimizer))):
            yield
        return
    before, step = vars(optimizer).get("step"), optimizer.step

    def stepped(*args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        # Megatron returns whether it updated the weights, and DeepSpeed keeps a flag.
        has_failed = isinstance(result, tuple) and result[0] is False
        ended(has_failed or bool(getattr(optimizer, "overflow", False)))
        return result

    optimizer.step = stepped
    try:
        yield
    finally:
        del optimizer.step
        vars(optimizer).update({"step": before} if before else {})


@contextmanager
def after_any_optimizer(
    stages: Sequence[nn.Module], ended: Callable[[WasSkipped | bool], None]
) -> Iterator[None]:
    """Calls `ended` after each step of the first torch optimizer that updates the model."""
    found: list[Any] = []
    others: set[int] = set()

    def stepped(optimizer: Any, *_: object) -> None:
        if not found and id(optimizer) not in others:
            held = {id(p) for group in optimizer.param_groups for p in group["params"]}
            is_ours = any(id(p) in held for stage in stages for p in stage.parameters())
            found.append(optimizer) if is_ours else others.add(id(optimizer))
        if found and found[0] is optimizer:
            ended(_skip_of(optimizer))

    with register_optimizer_step_post_hook(torch.compiler.disable(stepped)):  # type: ignore[no-untyped-call]
        yield


def _skip_of(optimizer: Any) -> WasSkipped | bool:
    """A loss scaler calls a fused optimizer after an overflow too, and tells it so."""
    found_inf = getattr(optimizer, "found_inf", None)
    return (lambda: bool(found_inf.any())) if isinstance(found_inf, Tensor) else False


def master_of(optimizer: Any, weight: Any) -> Tensor | None:
    """A quantized weight's original, if Transformer Engine's or Megatron's optimizer has it."""
    inner = getattr(optimizer, "chained_optimizers", [optimizer])
    tables = (getattr(getattr(each, "optimizer", each), "state", {}) for each in inner)
    kept = [
        t[weight].get(k) for t in tables if weight in t for k in ("master_param", "master_weight")
    ]
    for master in (*kept, getattr(weight, "main_param", None)):
        if (
            isinstance(master, Tensor)
            and master.is_floating_point()
            and master.shape == weight.shape
        ):
            return master.detach()
    return None
