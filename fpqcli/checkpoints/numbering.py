"""Reads the numbers of layers and experts out of tensors' names."""

import re
from typing import NamedTuple

_LISTED = re.compile(
    r"(?<![^./])(?:layers?|h|blocks?|blk|resnets|\w*transformer_blocks)[./_]([0-9]{1,9})(?![^./])"
)
#: A number that is a whole word, or that ends one as in `layer_3`. Starting the pattern on a digit
#: makes a search several times quicker.
_NUMBER = re.compile(r"([0-9](?<![^./_][0-9])[0-9]{0,8})(?![^./_])")
_EXPERT = re.compile(r"(experts?[./_])([0-9]{1,9})(?![^./_])")


class Layer(NamedTuple):
    """Where a name has its layer's number, as in `model.layers.` + `3` + `.mlp.up_proj`."""

    before: str
    number: int
    after: str
    #: Whether the word before the number says that it counts layers, as `layers` and `h` do.
    is_certain: bool


def layer_in(name: str, innermost: bool = False) -> Layer | None:
    """Finds the number in a list of layers, or failing that the first that is no expert's."""
    listed = list(_LISTED.finditer(name)) if innermost else [_LISTED.search(name)]
    numbers = (n for n in _NUMBER.finditer(name) if "expert" not in name[: n.start()][-8:])
    if not (found := (listed and listed[-1]) or next(numbers, None)):
        return None
    return Layer(name[: found.start(1)], int(found[1]), name[found.end() :], found.re is _LISTED)


def layer_number(name: str) -> int | None:
    """The number of the layer that a tensor or a module is in, if it is in one."""
    return layer.number if (layer := layer_in(name)) else None


def expert_number(name: str) -> int | None:
    """The number of the expert that a tensor or a module is in, if it is in one."""
    return int(found[2]) if (found := _EXPERT.search(name)) else None


def with_expert(name: str, number: str) -> str:
    """The name with its expert's number, if it has one, replaced by `number`."""
    return _EXPERT.sub(rf"\g<1>{number}", name) if "expert" in name else name


def folded(name: str) -> str:
    """The name with each layer's or expert's number as *. It is a pattern for `--tensor`."""
    return _NUMBER.sub("*", name)


def kin(name: str) -> str:
    """What a module's name has in common with those of its like in other layers and experts."""
    return folded(name.removesuffix(".weight"))
