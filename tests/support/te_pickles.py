"""Stand-ins that pickle as Transformer Engine 2.21's classes do, since it needs a GPU to import."""

import sys
import types
from unittest import mock

import torch

_PACKAGE = "transformer_engine.pytorch"
_MODULES = {}


def _declared(module, name, thing):
    thing.__module__, thing.__name__, thing.__qualname__ = f"{_PACKAGE}.{module}", name, name
    own = _MODULES.setdefault(thing.__module__, types.ModuleType(thing.__module__))
    return vars(own).setdefault(name, thing)


class _Call:
    def __init__(self, function, args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


def dtype(number):
    return _Call(_declared("constants", "DType", lambda: None), (number,))


def tensor(kind, *args):
    rebuild = _declared(f"tensor.{kind}_tensor", f"_make_{kind}_tensor_in_reduce_ex", lambda: None)
    return _Call(rebuild, args)


def instance(module, name, **attributes):
    made = _declared(f"tensor.{module}", name, type(name, (), {}))()
    vars(made).update(attributes)
    return made


def save(state, path):
    parents = {"transformer_engine": types.ModuleType("transformer_engine")}
    with mock.patch.dict(sys.modules, parents | _MODULES):
        torch.save(state, path)
    return path
