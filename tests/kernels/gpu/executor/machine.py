"""Runs all the threads of a grid in lock step. A register is an array with an entry per thread."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, reduce
from itertools import accumulate

import numpy as np

from gpu.executor.arithmetic import TYPES, UNSIGNED, extreme, joined, meaning, pieces, unsigned
from gpu.executor.program import Address, Operand, Program, PtxError, Register

WARP = 32
#: What a register or shared memory holds before it is written.
GARBAGE = 0xA5
#: Two warps race if they make these accesses to one byte of shared memory with no barrier between.
CONFLICTS = {"load": ("store", "atomic"), "store": ("load", "atomic"), "atomic": ("load", "store")}
NOBODY, SEVERAL = -1, -2


class Machine:
    """`buffers` are the only global memory that the kernel may touch: bytes, by address."""

    def __init__(
        self,
        program: Program,
        arguments: Sequence[np.generic],
        buffers: dict[int, np.ndarray],
        *,
        grid: int,
        programs: Sequence[int],
        threads: int,
        shared_bytes: int,
        accesses: list | None = None,
    ) -> None:
        self.program, self.buffers, self.threads = program, buffers, threads
        #: Gets the kind, warps, addresses and size of each access to global memory.
        self.accesses = accesses
        self.count = len(programs) * threads
        self.thread = np.arange(self.count)
        # The arrays that a kernel declares lie before the memory that its launch asks for.
        starts = [0, *accumulate(program.shared.values())]
        size = starts[-1] + -(-shared_bytes // 16) * 16
        self.shared = np.full((len(programs), size), GARBAGE, np.uint8)
        #: For each kind of access and each shared byte: the warp that made one since a barrier.
        self.touched = {kind: np.full(self.shared.shape, NOBODY, np.int8) for kind in CONFLICTS}
        self.registers: dict[Register, np.ndarray] = {}
        self.symbols = {
            "%tid.x": self.thread % threads,
            "%laneid": self.thread % WARP,
            "%ctaid.x": np.repeat(programs, threads),
            "%nctaid.x": np.full(self.count, grid),
            **{
                name: np.full(self.count, start)
                for name, start in zip((*program.shared, "global_smem"), starts, strict=True)
            },
        }
        self.parameters = dict(zip(program.parameters, arguments, strict=True))
        self.active, self.everyone = np.ones(self.count, bool), True

    @np.errstate(all="ignore")
    def run(self) -> None:
        """Threads that a branch parts wait at their labels. The earliest run first, and rejoin."""
        code, labels = self.program.instructions, self.program.labels
        steps, meeting_points = [_handler(line.opcode) for line in code], set(labels.values())
        waiting = {0: self.active}
        while waiting:
            at = min(waiting)
            running = waiting.pop(at)
            everyone = running.all()
            while True:
                line, step, at = code[at], steps[at], at + 1
                self.active, self.everyone = running, everyone
                if line.guard:
                    self.active = running & (self.read(line.guard, "pred") != line.negated)
                    self.everyone = self.active.all()
                if step is None:  # `ret` has no label, and so its threads go nowhere.
                    moves = [(labels[label], self.active) for label in line.operands]
                    moves.append((at, running & ~self.active))
                    break
                step(self, *line.operands)
                if at in meeting_points:
                    moves = [(at, running)]
                    break
            for target, threads in moves:
                if threads.any():
                    waiting[target] = waiting.get(target, False) | threads

    def read(self, operand: Operand, kind: str) -> np.ndarray:
        dtype = TYPES[kind]
        if isinstance(operand, int):
            return _literal(operand, kind, self.count)
        if isinstance(operand, tuple):
            return joined(
                *(self.read(part, f"b{8 * dtype.itemsize // len(operand)}") for part in operand)
            )
        if isinstance(operand, Register):
            value = self._held(operand)
        elif operand in self.symbols:
            value = self.symbols[operand]
        else:
            raise PtxError(f"unknown operand {operand}")
        return (
            value
            if kind == "pred"
            else value.astype(UNSIGNED[dtype.itemsize], copy=False).view(dtype)
        )

    def write(self, operand: Operand, value: np.ndarray) -> None:
        if isinstance(operand, tuple):
            parts = pieces(value, f"u{value.itemsize // len(operand)}")
            for register, part in zip(operand, parts, strict=True):
                if register != "_":
                    self.write(register, part)
            return
        if operand.bits > 1:
            # A narrow value is widened by its own signedness.
            value = value if value.dtype.kind == "i" else unsigned(value)
            value = value.astype(UNSIGNED[operand.bits // 8], copy=False)
        if not self.everyone:
            value = np.where(self.active, value, self._held(operand))
        self.registers[operand] = value

    def _held(self, register: Register) -> np.ndarray:
        if register in self.registers:
            return self.registers[register]
        if register.bits == 1:
            return np.ones(self.count, bool)
        size = register.bits // 8
        return np.full(self.count * size, GARBAGE, np.uint8).view(f"u{size}")

    def locate(
        self, space: str, address: Address, size: int, kind: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Bytes, and the index in them of each active thread's `size` bytes."""
        base = self.read(address.base, "s64" if space == "global" else "s32")
        start = base[self.active].astype(np.int64) + address.offset
        if (start % size).any():
            raise PtxError(f"misaligned {size}-byte access to {space} memory")
        if space == "shared":
            memory, limit = self.shared.reshape(-1), self.shared.shape[1]
            origin = self.thread[self.active] // self.threads * limit
        else:
            if self.accesses is not None:
                self.accesses.append((kind, self.thread[self.active] // WARP, start, size))
            first = max((at for at in self.buffers if at <= start[0]), default=min(self.buffers))
            memory, start, origin = self.buffers[first], start - first, 0
            limit = len(memory)
        if start.min() < 0 or start.max() + size > limit:
            raise PtxError(f"access outside {space} memory in {self.program.name}")
        index = (start + origin)[:, None] + np.arange(size)
        if space == "shared":
            self._refuse_races(kind, index)
        return memory, index

    def _refuse_races(self, kind: str, index: np.ndarray) -> None:
        """Lock step would hide a missing barrier."""
        warp = (self.thread[self.active] % self.threads // WARP).astype(np.int8)[:, None]
        for other in CONFLICTS[kind]:
            before = self.touched[other].reshape(-1)[index]
            if ((before != NOBODY) & (before != warp)).any():
                raise PtxError(f"warps race in {self.program.name}: {other}, and then {kind}")
        own = self.touched[kind].reshape(-1)
        before = own[index]
        own[index] = warp
        own[index[(own[index] != warp) | ((before != NOBODY) & (before != warp))]] = SEVERAL

    def barrier(self) -> None:
        self.together(self.threads)
        for warps in self.touched.values():
            warps[self.active[:: self.threads]] = NOBODY

    def together(self, width: int) -> None:
        """An exchange needs all of a warp, and a barrier all of a program."""
        groups = self.active.reshape(-1, width)
        if (groups.any(axis=1) != groups.all(axis=1)).any():
            raise PtxError(f"only some of {width} threads that must meet did so")


@lru_cache(maxsize=1024)
def _literal(bits: int, kind: str, count: int) -> np.ndarray:
    if kind == "pred":
        return np.full(count, bits != 0)
    size = TYPES[kind].itemsize
    return np.full(count, bits % 2 ** (8 * size), UNSIGNED[size]).view(TYPES[kind])


def _as_tuple(operand: Operand) -> tuple:
    return operand if isinstance(operand, tuple) else (operand,)


def _parameter(m: Machine, kind: str, target: Register, address: Address) -> None:
    value = m.parameters[address.base]
    if value.itemsize != TYPES[m.program.parameters[address.base]].itemsize:
        raise PtxError(f"{address.base} was passed as {value.dtype}, which is not its size")
    m.write(
        target, np.repeat(np.frombuffer(value.tobytes(), TYPES[kind], 1, address.offset), m.count)
    )


def _load(m: Machine, space: str, kind: str, targets: Operand, address: Address) -> None:
    if m.active.any():
        targets, dtype = _as_tuple(targets), TYPES[kind]
        memory, index = m.locate(space, address, len(targets) * dtype.itemsize, "load")
        values = np.zeros((m.count, len(targets)), dtype)
        values[m.active] = memory[index].view(dtype)
        for target, value in zip(targets, values.T.copy(), strict=True):
            m.write(target, value)


def _store(m: Machine, space: str, kind: str, address: Address, sources: Operand) -> None:
    if m.active.any():
        values = np.stack([m.read(source, kind) for source in _as_tuple(sources)], axis=1)
        raw = values[m.active].view(np.uint8)
        memory, index = m.locate(space, address, raw.shape[1], "store")
        memory[index] = raw
        if space == "global" and (memory[index] != raw).any():
            raise PtxError(f"threads of {m.program.name} store different values to one address")


def _atomic(m: Machine, space: str, name: str, kind: str, *operands: Operand) -> None:
    """What the address held before depends on the order of threads, so it reads as garbage."""
    *unused, address, source = operands
    if m.active.any():
        values = m.read(source, kind)[m.active]
        memory, index = m.locate(space, address, values.itemsize, "atomic")
        combine = {"max": np.maximum, "add": np.add}[name]
        combine.at(memory.view(values.dtype), index[:, 0] // values.itemsize, values)
    for register in unused:
        m.registers.pop(register, None)


def _matrix_index(
    m: Machine, transposed: str | None, address: Address, count: int, kind: str
) -> np.ndarray:
    """Where in shared memory the four bytes of each of `count` registers of each thread lie.

    Thread 8 * n + r of a warp gives the address of row r of 8x8 matrix n, and thread t holds items
    2 * (t % 4) and the next of row t // 4, or if `transposed` of that column.
    """
    m.together(WARP)
    running, lane = m.active, m.thread % WARP
    m.active = running & (lane < 8 * count)
    rows = np.zeros(m.count, np.int64)
    rows[m.active] = m.locate("shared", address, 16, kind)[1][:, 0]
    m.active = running
    line, items = (lane // 4)[:, None, None], (2 * (lane % 4))[:, None, None] + np.arange(2)
    row, item = (items, line) if transposed else (line, items)
    givers = (m.thread - lane)[:, None, None] + 8 * np.arange(count)[:, None] + row
    return ((rows[givers] + 2 * item)[..., None] + np.arange(2)).reshape(m.count, count, 4)


def _load_matrices(m: Machine, transposed: str | None, targets: Operand, address: Address) -> None:
    index = _matrix_index(m, transposed, address, len(targets := _as_tuple(targets)), "load")
    for n, target in enumerate(targets):
        m.write(target, m.shared.reshape(-1)[index[:, n]].view(np.uint32)[:, 0])


def _store_matrices(m: Machine, transposed: str | None, address: Address, sources: Operand) -> None:
    index = _matrix_index(m, transposed, address, len(sources := _as_tuple(sources)), "store")
    for n, source in enumerate(sources):
        raw = np.ascontiguousarray(m.read(source, "b32")).view(np.uint8).reshape(-1, 4)
        m.shared.reshape(-1)[index[m.active, n]] = raw[m.active]


def _shuffle(m: Machine, mode: str, target: Register, *sources: Operand) -> None:
    value, lane, clamp, members = (m.read(source, "b32") for source in sources)
    if (clamp != WARP - 1).any() or (members != 2**WARP - 1).any():
        raise PtxError("a shuffle of part of a warp")
    m.together(WARP)
    lane = lane % WARP
    m.write(target, value[m.thread ^ lane if mode == "bfly" else m.thread // WARP * WARP + lane])


def _reduce(
    m: Machine, name: str, kind: str, target: Register, source: Operand, members: Operand
) -> None:
    if (m.read(members, "b32") != 2**WARP - 1).any():
        raise PtxError("a reduction of part of a warp")
    m.together(WARP)
    lanes = m.read(source, kind).reshape(-1, WARP).T
    combine = (
        (lambda a, b: extreme(name, a, b)) if kind == "f32" else meaning(f"{name}.{kind}").function
    )
    m.write(target, np.repeat(reduce(combine, lanes), WARP))


def _move(m: Machine, kind: str, target: Operand, source: Operand) -> None:
    m.write(target, m.read(source, kind))


_KIND = r"([bsuf](?:8|16|32|64))"
#: Each takes the machine, the pattern's groups, and then the operands.
_RULES = {
    r"mov\.(pred|[bsuf](?:16|32|64))": _move,
    rf"ld\.param(?:::entry)?\.{_KIND}": _parameter,
    rf"ld\.(global|shared)(?:::cta)?(?:\.v[24])?\.{_KIND}": _load,
    rf"st\.(global|shared)(?:::cta)?(?:\.v[24])?\.{_KIND}": _store,
    r"(?:atom|red)\.(global)\.gpu\.relaxed\.(max|add)\.(s32|u64)": _atomic,
    r"red\.(shared)\.(add)\.(u32)": _atomic,
    r"ldmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16": _load_matrices,
    r"stmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16": _store_matrices,
    r"shfl\.sync\.(bfly|idx)\.b32": _shuffle,
    r"redux\.sync\.(min|max|add)\.([suf]32)": _reduce,
    r"bar\.sync": lambda m, barrier: m.barrier(),
    r"bar\.warp\.sync": lambda m, members: m.together(WARP),
}


@cache
def _handler(opcode: str) -> Callable[..., None] | None:
    """None for an instruction that only moves threads."""
    if opcode in ("bra", "bra.uni", "ret"):
        return None
    for pattern, rule in _RULES.items():
        if found := re.fullmatch(pattern, opcode):
            return lambda m, *operands: rule(m, *found.groups(), *operands)
    function, kinds = meaning(opcode).function, meaning(opcode).sources

    def compute(m: Machine, target: Operand, *sources: Operand) -> None:
        values = (m.read(source, kinds[min(n, len(kinds) - 1)]) for n, source in enumerate(sources))
        m.write(target, function(*values))

    return compute
