"""From the text of one kernel to a list of instructions."""

import re
from dataclasses import dataclass, field
from functools import cache


class PtxError(Exception):
    """The kernel did something that a GPU forbids, or that the executor does not know."""


# Compared by identity, which is quick to hash: `_register` makes each only once.
@dataclass(frozen=True, eq=False)
class Register:
    name: str
    #: 1 for a predicate.
    bits: int


_register = cache(Register)


@dataclass(frozen=True)
class Address:
    base: Register | str
    offset: int


#: A literal is its bits. A string names a label or a special register. A tuple is a vector.
Operand = Register | Address | int | str | tuple


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: tuple[Operand, ...]
    guard: Register | None
    negated: bool


@dataclass
class Program:
    name: str
    #: The type of each parameter, by name.
    parameters: dict[str, str]
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    #: The bytes of each array that it declares in shared memory, besides Triton's own.
    shared: dict[str, int] = field(default_factory=dict)


def parse(ptx: str) -> Program:
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\b.*", "", ptx, flags=re.M)
    name, header, body = re.search(
        r"\.entry (\w+)\((.*?)\).*?\{(.*?)\$L__func_end", ptx, flags=re.S
    ).groups()
    parameters = re.findall(r"\.param \.(\w+) .*?(\w+)\s*(?:,|$)", header.strip(), flags=re.M)
    program = Program(name, {parameter: kind for kind, parameter in parameters})
    widths = {}
    for statement in body.split(";"):
        statement = statement.lstrip("{} \t\n")
        while label := re.match(r"(\$\w+):[{}\s]*", statement):
            program.labels[label[1]] = len(program.instructions)
            statement = statement[label.end() :]
        if declared := re.match(r"\.reg\s+\.(?:pred|[a-z](\d+))\s+(.*)", statement, flags=re.S):
            # %r<9> declares %r0 to %r8. Inline assembly reuses plain names, at any width.
            for register in declared[2].split(","):
                widths[register.strip().split("<")[0]] = int(declared[1] or 1)
        elif array := re.fullmatch(r"\.shared \.align 4 \.b32 (\w+)\[(\d+)\]", statement):
            program.shared[array[1]] = 4 * int(array[2])
        elif statement.startswith(".local"):
            continue  # LLVM may declare local memory that it never uses. Any use is refused.
        elif statement:
            program.instructions.append(_instruction(statement, widths))
    return program


def _instruction(statement: str, widths: dict[str, int]) -> Instruction:
    negated, guard, opcode, rest = re.match(
        r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", statement, flags=re.S
    ).groups()
    texts = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", rest)
    operands = tuple(_operand(text, widths) for text in texts)
    return Instruction(opcode, operands, guard and _operand(guard, widths), bool(negated))


def _operand(text: str, widths: dict[str, int]) -> Operand:
    text = text.strip()
    if text[0] == "{":
        return tuple(_operand(part, widths) for part in text[1:-1].split(","))
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(_operand(base, widths), int(offset or 0))
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", text):
        return int(text.rstrip("U"), 0)
    bits = widths.get(text) or widths.get(text.rstrip("0123456789"))
    return _register(text, bits) if bits else text
