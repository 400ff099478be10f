"""The small floats of the OCP Microscaling specification."""

import math
from dataclasses import dataclass

FLOAT32_MAX = float.fromhex("0x1.fffffep127")
BFLOAT16_MAX = float.fromhex("0x1.fep127")

#: The dtypes that can be quantized, with their largest values.
INPUT_DTYPES = {"bfloat16": BFLOAT16_MAX, "float16": 65504.0, "float32": FLOAT32_MAX}


def dtype_name(dtype: object) -> str:
    """Returns the name of a torch dtype, such as "bfloat16", without importing torch."""
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Element:
    """A small floating-point type with a sign bit, an exponent, a mantissa and subnormals."""

    exponent_bits: int
    mantissa_bits: int
    max: float
    #: The torch dtype that holds the codes.
    dtype: str = "uint8"
    has_nan: bool = False
    has_inf: bool = False

    @property
    def name(self) -> str:
        """Its name, such as "e4m3"."""
        return f"e{self.exponent_bits}m{self.mantissa_bits}"

    @property
    def bits(self) -> int:
        """The width of a code, including the sign."""
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        """The bias of the exponent."""
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def emax(self) -> int:
        """The exponent of the largest value."""
        return math.frexp(self.max)[1] - 1

    @property
    def codes_per_byte(self) -> int:
        """How many codes are stored in a byte: two for FP4, and otherwise one."""
        return 8 // self.bits

    @property
    def nan_code(self) -> int:
        """What NaN is cast to. In a type without NaN this is the largest value, as on a GPU."""
        return (1 << (self.bits - 1)) - 1

    @property
    def overflow_threshold(self) -> float:
        """Halfway from the largest value to the next one, were there a next one."""
        return self.max + math.ldexp(1.0, self.emax - self.mantissa_bits - 1)

    def value(self, code: int) -> float:
        """The value of a code whose sign bit is clear."""
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        significand = mantissa + (1 << self.mantissa_bits if exponent else 0)
        value = math.ldexp(significand, max(exponent, 1) - self.bias - self.mantissa_bits)
        if value <= self.max:
            return value
        return math.inf if self.has_inf and mantissa == 0 else math.nan


E4M3 = Element(4, 3, 448.0, "float8_e4m3fn", has_nan=True)
E5M2 = Element(5, 2, 57344.0, "float8_e5m2", has_nan=True, has_inf=True)
E2M3 = Element(2, 3, 7.5)
E3M2 = Element(3, 2, 28.0)
E2M1 = Element(2, 1, 6.0)
#: Transformer Engine's other type for NVFP4's block scales. It is stored without a sign bit.
UE5M3 = Element(5, 3, 114688.0, has_nan=True)
