"""Takes several models over several batches one block at a time, so each block is read only once.

Each batch runs the model's own `forward` as a coroutine, which pauses before every block. So
whatever an architecture passes from block to block, fpq need not know of it.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from greenlet import GreenletExit, getcurrent, greenlet
from torch import Tensor

from fpq_kernels.internal import BackendError
from fpqcli.errors import FileError, FpqError
from fpqcli.models.job import first_line, require_not_out_of_memory
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.models.text.sequences import ABSENT

#: The most logits that exist at once.
_LOGIT_ITEMS = 1 << 24


class Pass(greenlet):
    """One model on its way through one batch of sequences."""

    def __init__(self, model: StreamedModel, tokens: Tensor) -> None:
        super().__init__(self._forward)
        self.model, self.tokens = model, tokens.to(model.context.device)
        #: The block that it has paused before, and the output of the block before that.
        self.block: int | None = None
        self.hidden: Any = None
        #: What the decoder returned, once it has.
        self.output: Any = None

    @classmethod
    def current(cls) -> "Pass":
        """The pass whose layer is running."""
        current = getcurrent()
        assert isinstance(current, Pass)
        return current

    def resume(self) -> None:
        """Runs on until the next block, or until the decoder's end."""
        self.model.context.sequences, self.hidden = len(self.tokens), None
        self.switch()

    def logits(self, sequence: int, span: slice) -> Tensor:
        """Runs the rest of the model on some tokens, with the decoder's work already done."""
        model, output = self.model, copy.copy(self.output)
        output["last_hidden_state"] = output[0][sequence : sequence + 1, span]
        model.context.sequences, model.decoder.forward = 1, lambda *_, **__: output
        try:
            found: Tensor = model.module(
                input_ids=self.tokens[sequence : sequence + 1, span], use_cache=False
            ).logits
        finally:
            del model.decoder.forward
        return found[0].float()

    def _forward(self) -> None:
        self.model.module(input_ids=self.tokens, use_cache=False)


def by_block(passes: Sequence[Sequence[Pass]]) -> Iterator[tuple[int, Sequence[Pass]]]:
    """Runs the passes, which are grouped by model.

    As each model finishes a block, this yields the block's number and that model's passes.
    """
    with ExitStack() as stack:
        for runner in passes:
            stack.enter_context(_pausing(runner))
            with running(runner[0].model):
                for each in runner:
                    each.resume()
        while waiting := [runner for runner in passes if not runner[0].dead]:
            for runner in waiting:
                number = runner[0].block
                assert number is not None
                with running(runner[0].model), runner[0].model.loaded(number):
                    for each in runner:
                        each.resume()
                yield number, runner


@contextmanager
def running(model: StreamedModel) -> Iterator[None]:
    """Turns whatever an architecture raises into an error that names the model."""
    try:
        yield
    except (FpqError, BackendError, MemoryError):
        raise
    except Exception as error:
        require_not_out_of_memory(error, model.context.device)
        problem = (
            f"fpq cannot run {type(model.module).__name__} a block at a time ({first_line(error)})"
        )
        raise FileError(model.label, f"{problem}.") from error


@contextmanager
def _pausing(passes: Sequence[Pass]) -> Iterator[None]:
    model = passes[0].model
    numbers = {block: n for n, block in enumerate(model.blocks)}

    def before_block(block: Any, _: Any) -> None:
        if isinstance(current := getcurrent(), Pass) and current.parent is not None:
            current.block = numbers[block]
            current.parent.switch()

    def after_block(_: Any, __: Any, output: Any) -> None:
        if isinstance(current := getcurrent(), Pass):
            current.hidden = output[0] if isinstance(output, tuple | list) else output

    def after_decoder(_: Any, __: Any, output: Any) -> None:
        if isinstance(current := getcurrent(), Pass):
            current.output = output
            raise GreenletExit  # The head would make every logit at once.

    with ExitStack() as hooks:
        for block in model.blocks:
            hooks.enter_context(block.register_forward_pre_hook(before_block))
            hooks.enter_context(block.register_forward_hook(after_block))
        hooks.enter_context(model.decoder.register_forward_hook(after_decoder))
        try:
            yield
        finally:
            for each in (each for each in passes if not each.dead):
                each.throw()


def batches_of(tokens: Tensor, model: StreamedModel) -> list[Tensor]:
    """Cuts sequences into batches of one length, whose widest activation takes a bounded memory."""
    items = 1 << (24 if model.context.device == "cpu" else 28)
    most = min(items // model.widest, items >> 13)
    lengths, counts = torch.unique_consecutive((tokens != ABSENT).sum(1), return_counts=True)
    alike = zip(torch.split(tokens, counts.tolist()), lengths.tolist(), strict=True)
    return [b for rows, n in alike for b in torch.split(rows[:, :n], max(1, most // n))]


def logit_spans(model: StreamedModel, length: int) -> list[slice]:
    """Cuts a sequence into runs of positions whose logits take a bounded memory."""
    step = max(1, _LOGIT_ITEMS // model.text_config.vocab_size)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
