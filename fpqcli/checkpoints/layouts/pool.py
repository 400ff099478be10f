"""The arrays that no layout has claimed yet, and what the file says about itself."""

import json
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Literal

from fpqcli.checkpoints.containers.archive import Archive, Array, Foreign
from fpqcli.checkpoints.tensors import TensorInfo, view_of
from fpqcli.findings import Finding


class UnreadableError(Exception):
    """The arrays are named like a layout but do not fit it. Reading them anyway could be wrong."""

    fault: Literal["missing-scale", "scale-shape", None] = None


class MisfitError(UnreadableError):
    """fpq knows the layout, but the scales have the wrong shape for it."""

    fault = "scale-shape"


class MissingPartError(UnreadableError):
    """fpq knows the layout, but one of its arrays is absent."""

    fault = "missing-scale"

    def __init__(self, what_is: str) -> None:
        super().__init__(f"{what_is} missing, perhaps in another shard")


class Pool:
    """The arrays of an archive that no layout has claimed yet, and the tensors made so far."""

    def __init__(self, archive: Archive, scale_layout: str | None, findings: list[Finding]) -> None:
        self.archive, self.scale_layout, self.findings = archive, scale_layout, findings
        self.entries = dict(archive.entries)
        # Most entries are neither, and each layout looks through these.
        self._foreign = [name for name, entry in self.entries.items() if type(entry) is Foreign]
        self._suffixed = [name for name in self.entries if not name.endswith(".weight")]
        self.tensors: list[TensorInfo] = []
        #: The names of tensors that are unsupported without being quantized, such as sparse ones.
        self.oddities: set[str] = set()

    def array(self, name: str) -> Array | None:
        """Returns the unclaimed plain array with this name, or None."""
        entry = self.entries.get(name)
        return entry if isinstance(entry, Array) else None

    def ending(self, suffix: str) -> Iterator[tuple[str, Array]]:
        """Yields each unclaimed array whose name ends in `suffix`, with the rest of its name.

        For speed, names that end in ".weight" are never searched.
        """
        for name in [name for name in self._suffixed if name.endswith(suffix)]:
            if array := self.array(name):
                yield name.removesuffix(suffix), array

    def foreign(self, prefix: str) -> list[tuple[str, Foreign]]:
        """Lists the unclaimed `Foreign` entries whose kind starts with `prefix`."""
        found = ((name, self.entries.get(name)) for name in self._foreign)
        return [(n, e) for n, e in found if isinstance(e, Foreign) and e.kind.startswith(prefix)]

    def claim(
        self, name: str, parts: list[str], build: Callable[[], TensorInfo], producer: str | None
    ) -> None:
        """Replaces those of `parts` that exist with the tensor that `build` returns.

        If `build` raises UnreadableError, they become one unsupported tensor instead.
        """
        try:
            tensor = build()
        except UnreadableError as error:
            self.refuse(name, parts, error, producer)
            return
        taken = [self.entries.pop(part, None) for part in parts]
        tensor.arrays = tuple([entry for entry in taken if isinstance(entry, Array)])
        tensor.producer = producer
        self.tensors.append(tensor)

    def refuse(
        self, name: str, parts: list[str], reason: UnreadableError, producer: str | None = None
    ) -> None:
        """Replaces those of `parts` that exist with one unsupported tensor."""
        entries = [self.entries.pop(part) for part in dict.fromkeys(parts) if part in self.entries]
        first = entries[0]
        tensor = TensorInfo(
            name,
            first.shape if isinstance(first, Foreign) else None,
            first.kind if isinstance(first, Foreign) else first.dtype,
            "unsupported",
            nbytes=sum(entry.nbytes for entry in entries),
            reason=str(reason),
            fault=reason.fault,
            producer=producer,
        )
        if isinstance(first, Foreign) and first.kind.startswith("GGUF ") and first.fields:
            tensor.ggml_blocks, tensor.view = (
                first.fields["blocks"],
                view_of(name, first.shape or ()),
            )
        self.tensors.append(tensor)

    def metadata_json(self, key: str) -> dict[str, Any]:
        """Parses one value of the file's metadata, as `metadata_table` does."""
        return metadata_table(self.archive, key)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config.json beside the file, or an empty table."""
        return self.archive.configs.get("config.json", {})

    @cached_property
    def quantization(self) -> dict[str, Any]:
        """The exporter's quantization settings, merged from every place that may hold them."""
        separate = self.archive.configs.get("hf_quant_config.json", {})
        params = self.archive.configs.get("params.json", {})
        mistral = table(params.get("quantization"))
        tile = [mistral.get("block_size_out"), mistral.get("block_size_in")]
        is_fp8 = str(mistral.get("qformat_weight")).startswith("fp8")
        return {
            **({"quant_method": "fp8", "weight_block_size": tile} if is_fp8 else mistral),
            **table(params.get("quantization_config")),
            **({"quant_method": "modelopt"} if separate else {}),
            **table(separate.get("quantization")),
            **self.metadata_json("quantization_config"),
            **table(table(self.config.get("text_config")).get("quantization_config")),
            **table(self.config.get("compression_config")),
            **table(self.config.get("quantization_config")),
        }

    @cached_property
    def method(self) -> str | None:
        """The `quant_method` that the settings declare, or None."""
        method = self.quantization.get("quant_method")
        return method if isinstance(method, str) else None


def metadata_table(archive: Archive, key: str) -> dict[str, Any]:
    """Parses a metadata value as a JSON object. It is empty if that is absent or invalid."""
    try:
        return table(json.loads(archive.metadata.get(key, "")))
    except (ValueError, TypeError, RecursionError):
        return {}


def table(value: object) -> dict[Any, Any]:
    """Returns `value` if it is a dict, or else an empty one. Use it on any configuration."""
    return value if isinstance(value, dict) else {}
