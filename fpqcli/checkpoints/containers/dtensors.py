"""DTensors that each rank saved with torch.save. They are joined if every rank's file is there."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from fpqcli.checkpoints.containers.archive import Archive, Array, Foreign, Shape, is_count
from fpqcli.checkpoints.containers.chunks import Chunk, covers, joined_array
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.containers.pickles import PickledCall, attributes
from fpqcli.findings import Finding

#: The container of an archive that was joined from the files of several ranks.
JOINED = "dtensor"


@dataclass(frozen=True)
class _Part:
    """What one rank holds of a DTensor."""

    local: Array | Foreign
    whole: Shape
    #: The rank's place along each axis of the mesh, if the file gives it.
    coordinate: Shape | None
    #: For each axis of the mesh: the placement's class, the axis it cuts, and its split factor.
    placements: tuple[tuple[str, object, object], ...]
    #: For an axis of the tensor, the axes of the mesh that cut it, outermost first, if given.
    order: dict[int, tuple[object, ...]]


def has_dtensors(archive: Archive) -> bool:
    """Whether any of its entries is a DTensor."""
    return archive.container == "torch" and any(map(_is_dtensor, archive.entries.values()))


def join_ranks(ranks: Sequence[tuple[int, Archive]]) -> Archive | None:
    """Joins the files of several ranks, or returns None if any DTensor cannot be made whole.

    Other tensors may differ between ranks, so a repeated name gets its rank in front of it.
    """
    whole = Archive(JOINED, [file for _, archive in ranks for file in archive.files], {})
    whole.configs = ranks[0][1].configs
    parts: dict[str, list[_Part]] = {}
    for rank, archive in ranks:
        for name, entry in archive.entries.items():
            if not _is_dtensor(entry):
                whole.entries[f"rank_{rank}/{name}" if name in whole.entries else name] = entry
            elif part := _part(entry):
                parts.setdefault(name, []).append(part)
            else:
                return None
    for name, shards in parts.items():
        if name in whole.entries or (array := _joined(shards)) is None:
            return None
        whole.entries[name] = array
    return whole


def keep_local_parts(archive: Archive) -> None:
    """Replaces each DTensor with the part that this file holds, and warns if that is not all."""
    partial = []
    for name, entry in archive.entries.items():
        if not _is_dtensor(entry) or (part := _part(entry)) is None:
            continue
        if any("Partial" in kind for kind, _, _ in part.placements):
            reason = "one rank's term of a DTensor that has not been reduced"
            archive.entries[name] = Foreign(reason, part.whole, entry.nbytes)
            continue
        archive.entries[name] = part.local
        if part.local.shape != part.whole and any(cut is not None for _, cut, _ in part.placements):
            partial.append(name)
    if partial:
        message = (
            f"{archive.files[0]} holds only one rank's part of {len(partial):,} of its DTensors, "
            f"such as {partial[0]!r}, so their shapes and figures are those of that part. Plain "
            "DTensors are joined if PATH is a folder with the files of all ranks."
        )
        archive.findings.append(Finding("partial-tensor", "warning", None, message))


def _is_dtensor(entry: Array | Foreign) -> bool:
    return (
        type(entry) is Foreign
        and entry.kind.startswith("torch.distributed.")
        and entry.kind.endswith(".DTensor")
    )


def _part(entry: Array | Foreign) -> _Part | None:
    assert isinstance(entry, Foreign)
    local, spec = entry.fields.get("_local_tensor"), attributes(entry.fields.get("_spec"))
    placements, orders = spec.get("placements"), spec.get("shard_order")
    if not isinstance(local, Array | Foreign) or not isinstance(placements, tuple | list):
        return None
    if entry.shape is None or not all(isinstance(p, PickledCall) for p in placements):
        return None
    place = attributes(spec.get("mesh")).get("_coordinate_on_dim")
    place = tuple(place) if isinstance(place, list | tuple) else ()
    order = {}
    for item in orders if isinstance(orders, tuple | list) else ():
        match item:
            case PickledCall(args=(int(axis), tuple(mesh_axes))):
                order[axis] = mesh_axes
    return _Part(
        local,
        entry.shape,
        place if len(place) == len(placements) and all(map(is_count, place)) else None,
        tuple(
            (p.name, p.attributes.get("dim"), p.attributes.get("split_factor")) for p in placements
        ),
        order,
    )


def _joined(parts: Sequence[_Part]) -> Array | None:
    first = parts[0]
    arrays = {p.coordinate: p.local for p in parts if p.coordinate and isinstance(p.local, Array)}
    # Two files at one place in the mesh belong to different meshes, and may hold different data.
    if len(arrays) < len(parts) or any(
        (p.whole, p.placements, p.order) != (first.whole, first.placements, first.order)
        for p in parts
    ):
        return None
    dtype = next(iter(arrays.values())).dtype
    if BITS[dtype] < 8 or any(
        (array.dtype, len(array.shape)) != (dtype, len(first.whole)) for array in arrays.values()
    ):
        return None
    if any(kind not in ("Replicate", "Shard", "_StridedShard") for kind, _, _ in first.placements):
        return None

    offsets: dict[Shape, Shape] = dict.fromkeys(arrays, ())
    for axis in range(len(first.whole)):
        if (mesh_axes := _cutting(first, axis, list(arrays))) is None:
            return None
        turns = {place: tuple(place[m] for m in mesh_axes) for place in arrays}
        lengths = dict(sorted((turns[place], a.shape[axis]) for place, a in arrays.items()))
        starts = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))
        offsets = {place: (*offsets[place], starts[turns[place]]) for place in arrays}
    # Replicas have the same offsets, and one of them is enough.
    held = {offsets[place]: array for place, array in reversed(arrays.items()) if array.numel}
    chunks = [Chunk(at, array.shape, array.load) for at, array in held.items()]
    return joined_array(dtype, first.whole, chunks) if covers(first.whole, chunks) else None


def _cutting(part: _Part, axis: int, places: Sequence[Shape]) -> list[int] | None:
    """Returns the axes of the mesh that cut one axis of the tensor, outermost first."""
    cuts = [m for m, (_, dim, _) in enumerate(part.placements) if dim == axis]
    kinds = [part.placements[m][0] for m in cuts]
    if "_StridedShard" not in kinds:
        order = part.order.get(axis, cuts)
        return sorted(cuts, key=order.index) if all(m in order for m in cuts) else None
    # FSDP cuts up each piece that tensor parallelism has made, though it is first in the mesh.
    if kinds == ["_StridedShard", "Shard"]:
        pieces = len({place[cuts[1]] for place in places})
        return cuts[::-1] if part.placements[cuts[0]][2] == pieces else None
    return None
