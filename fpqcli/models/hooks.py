"""A module's hook that does not follow the module into a copy or a file."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


class OwnHook:
    """Wraps a hook so that it runs only on `owner`, and is pickled as one that does nothing."""

    def __init__(self, owner: nn.Module, hook: Callable[..., None]) -> None:
        self.owner, self.hook = owner, hook

    def __call__(self, module: nn.Module, *rest: object) -> None:
        # A shallow copy shares its original's hooks.
        if module is self.owner:
            self.hook(module, *rest)

    def __reduce__(self) -> tuple[Any, ...]:
        """A method that takes anything and does nothing, and loads where fpq is not installed.

        Loading a handle makes torch number later hooks above it, so none takes this one's place.
        """
        return getattr, (nullcontext(RemovableHandle(OrderedDict())), "__exit__")
