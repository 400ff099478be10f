"""What a plan must keep to: `--bits` for its layers, `--size` for the checkpoint, or `--kl`."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from fpqcli.errors import FpqError

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18}) ?(?:([kmgt])(i?))?b?")
_UNITS = ("B", "kB", "MB", "GB", "TB")


@dataclass(frozen=True)
class Budget:
    """A limit in bits for each weight, in bytes or in KL. Fractions keep an exact fit."""

    bits: Fraction | None = None
    size: int | None = None
    kl: float | None = None

    def layer_bytes(self, numel: int, other_bytes: int) -> int:
        """The bytes left for layers of `numel` weights, beside `other_bytes` of the rest."""
        if self.bits is not None:
            return math.floor(self.bits * numel / 8)
        return (self.size or 0) - other_bytes

    def require(self, least_bytes: int, numel: int, other_bytes: int) -> None:
        """Raises, naming the least budget that would do, if the smallest plan does not fit."""
        if self.kl is not None or self.layer_bytes(numel, other_bytes) >= least_bytes:
            return
        if self.bits is not None:
            smallest = f"--bits {math.ceil(Fraction(8000 * least_bytes, numel)) / 1000:g}"
        else:
            smallest = f"--size {_rounded_up(least_bytes + other_bytes)}"
        raise FpqError(f"no choice of these formats is that small. The least is {smallest}.")


def parse_budget(bits: float | None, size: str | None, kl: float | None) -> Budget:
    """Parses `--bits`, `--size` or `--kl`, of which exactly one must be given."""
    if [bits, size, kl].count(None) != 2:
        raise FpqError(
            "give one budget: --bits 5.5 for the layers, --size 40GB for everything, or --kl 0.1."
        )
    if kl is not None:
        if not 0 <= kl < math.inf:
            raise FpqError(f"--kl must be zero or more, and finite, not {kl}.")
        return Budget(kl=kl)
    if bits is not None:
        if not 0 < bits < math.inf:
            raise FpqError(f"--bits must be above zero and finite, not {bits}.")
        return Budget(bits=Fraction(str(bits)))
    if not (found := _SIZE.fullmatch(str(size).strip().lower())):
        raise FpqError(f"--size {size!r}: write a number and a unit, as in 40GB or 512MiB.")
    unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    return Budget(size=math.floor(Fraction(found[1]) * unit))


def _rounded_up(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, len(_UNITS) - 1)
    return f"{math.ceil(Fraction(100 * count, 1000**power)) / 100:g}{_UNITS[power]}"
