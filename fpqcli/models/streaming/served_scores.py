"""Scores a server's continuations, of which only the likeliest tokens' probabilities are known."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fpq_kernels.internal import Floats
from fpqcli.engines.servers import Continuation

#: A server's fp32 sums cannot tell a smaller probability for all the other tokens.
_LEAST_REST = 1e-5


class ServedScores:
    """The KL at each written token, over a model's own likeliest tokens and a bin for the rest."""

    def __init__(self, replies: Sequence[Continuation]) -> None:
        shape = len(replies), max(len(reply.ids) for reply in replies)
        self.replies, self.agreements, self.exact = replies, 0, torch.empty(0)
        self.served: Floats = np.full(shape, np.nan)
        self.stored: Floats = np.full(shape, np.nan)

    def add(self, model: int, sequence: int, span: slice, log_p: Tensor) -> None:
        """Takes the original's log-probabilities, as model 0, and then the stored checkpoint's."""
        if model == 0:
            self.exact = log_p.to("cpu", copy=True)
            return
        reply = self.replies[sequence]
        for n, candidates in enumerate(reply.candidates):
            if candidates and span.start <= (at := len(reply.prompt) - 1 + n) < span.stop:
                exact, top = (
                    self.exact[at - span.start],
                    log_p[at - span.start].topk(len(candidates)),
                )
                theirs = torch.tensor(list(candidates.values()), dtype=torch.float64)
                self.served[sequence, n] = _binned_kl(exact[list(candidates)], theirs)
                self.stored[sequence, n] = _binned_kl(exact[top.indices.cpu()], top.values.cpu())
                self.agreements += int(exact.argmax()) == next(iter(candidates))


def _binned_kl(exact: Tensor, other: Tensor) -> float:
    def with_rest(log_p: Tensor) -> Tensor:
        log_p = log_p.double().clamp(min=-100)
        return torch.cat(
            [log_p, (1 - log_p.exp().sum(0, True)).clamp(min=_LEAST_REST).log()]
        ).log_softmax(0)

    p, q = with_rest(exact), with_rest(other)
    return float((p.exp() * (p - q)).sum().clamp(min=0))
