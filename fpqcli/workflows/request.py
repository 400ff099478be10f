"""What a command is asked to do. The command line and the Python function build the same record."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from fpq_kernels.internal import BACKENDS, FLOAT32_MAX, SCALE_LAYOUTS, default_threads
from fpqcli.checkpoints.discovery import default_checkpoint
from fpqcli.checkpoints.opening import open_checkpoint
from fpqcli.checkpoints.tensors import Checkpoint
from fpqcli.errors import FpqError
from fpqcli.measuring.case_finder import Subject
from fpqcli.results.metrics import DUMP_KEYS, IDENTITY, METRICS, NEEDS_DUMP, SIZES, known_key
from fpqcli.runtime import launch
from fpqcli.runtime.devices import Compute
from fpqcli.runtime.process import long_lived
from fpqcli.settings.config import Config, load_config
from fpqcli.settings.parsing import one_of, parse_formats, parse_orientations, parse_rule
from fpqcli.settings.recipes import Formats, Recipe, cookbook
from fpqcli.settings.rules import LimitKey, Rule, Selection
from fpqcli.workflows.outputs import check_outputs, require_outside_model, require_replaceable

Texts = Sequence[str]
#: Runs of options that several commands take.
CHOOSING = "formats tensors exclude rules orientation"
MEASURING = (
    "metrics sort amax seed reference dump weight_only requantize stored_scale_layout output "
    "config device backend threads"
)
#: What `--output` writes for a command that passes or fails.
VERDICT_SUFFIXES = (".json", ".csv", ".html", ".xml", ".md")


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of every command that opens a checkpoint, as the user wrote them.

    Fields are named after the flags, and the properties parse them. Building a request parses them
    all, so a mistake is refused before any tensor is read.
    """

    #: The fields that the command takes as flags and the function as keywords, in `--help`'s order.
    options: ClassVar[str] = f"path {CHOOSING} sort output config"
    #: The extensions that `--output` may have.
    suffixes: ClassVar[Texts] = (".json", ".csv")

    path: str | None = None
    tensors: Texts = ()
    exclude: Texts = ()
    formats: Texts = ()
    rules: Texts = ()
    #: The recipes that a Python caller gave as objects. `formats` and `rules` have their names.
    recipes: Sequence[Recipe] = ()
    orientation: str | None = None
    stored_scale_layout: str | None = None
    sort: str | None = None
    config: Path | None = None
    output: Sequence[Path] = ()
    dump_blocks: Sequence[Path] = ()
    device: str = "cpu"
    backend: str | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        for name in dir(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                getattr(self, name)
        self.protect(filter(None, [self.configuration.path]))
        for file in (*self.output, *self.dump_blocks) if self.compute.ranks.rank == 0 else ():
            require_replaceable(file, self.configuration.baseline)

    @cached_property
    def compute(self) -> Compute:
        """Where the kernels run."""
        return parse_compute(self.device, self.backend, self.threads)

    @cached_property
    def configuration(self) -> Config:
        """The file that `--config` names, or else the nearest one."""
        return load_config(self.config)

    @cached_property
    def cookbook(self) -> dict[str, Formats]:
        """The recipes that have names of their own. The caller's go before the configuration's."""
        given = {recipe.name.lower() for recipe in self.recipes}
        configured = (r for r in self.configuration.recipes if r.name.lower() not in given)
        return cookbook([*self.recipes, *configured])

    @cached_property
    def selection(self) -> Selection:
        """The tensors to work on and their settings, from the flags and the configuration."""
        formats, way = parse_formats(self.formats, "--format", self.cookbook), self.orientation
        orientations = None if way is None else parse_orientations(way, "--orientation")
        flags = Rule(formats=formats, orientations=orientations, limits=self.limits())
        rules = [
            *(parse_rule(r, self.cookbook) for r in self.rules),
            flags,
            *self.configuration.rules,
        ]
        return Selection(rules, self.tensors, self.exclude, self.configuration.findings)

    @cached_property
    def sort_key(self) -> str | None:
        """The key that orders the rows. Only a command that measures can sort by an error."""
        keys = METRICS if isinstance(self, MeasureRequest) else [metric.name for metric in SIZES]
        return self.sort and one_of(self.sort, [*keys, *IDENTITY, *DUMP_KEYS], "--sort")

    def limits(self) -> dict[LimitKey, float]:
        """The limits that flags set on every tensor."""
        return {}

    def open(
        self, location: str | None, layout: str | None = None, whole: bool = True
    ) -> Checkpoint:
        """Opens a checkpoint, or the default one. If `whole`, a missing shard is an error."""
        layout = layout and one_of(layout, SCALE_LAYOUTS, "--stored-scale-layout")
        if location == "":
            raise FpqError("the path is empty. Is a shell variable unset?")
        location = location or self.configuration.checkpoint or default_checkpoint()
        with long_lived():
            checkpoint = open_checkpoint(location, layout, whole)
        self.protect(checkpoint.inputs)
        for file in (*self.output, *self.dump_blocks) if self.compute.ranks.rank == 0 else ():
            require_outside_model(file, checkpoint)
        return checkpoint

    def open_reference(self, location: str | None, checkpoint: Checkpoint) -> Checkpoint | None:
        """Opens `--reference`, or else the configuration's unless that is the checkpoint itself."""
        if location is None and (location := self.configuration.reference):
            paths = (os.path.realpath(path) for path in (location, checkpoint.label))
            location = location if len(set(paths)) > 1 else None
        return None if location is None else self.open(location)

    def protect(self, inputs: Iterable[Path], *also_written: Path) -> None:
        """Raises if an output cannot be written, or would replace one of these inputs."""
        if self.compute.ranks.rank == 0:  # Other ranks' machines need not have rank 0's folders.
            outputs = [(file, self.suffixes) for file in self.output]
            outputs += [(file, (".json", ".csv", ".safetensors")) for file in self.dump_blocks]
            check_outputs([*outputs, *((file, ()) for file in also_written)], list(inputs))


@dataclass(frozen=True, kw_only=True)
class MeasureRequest(Request):
    """The options that `stats` and `check` share."""

    is_gate: ClassVar[bool] = False

    metrics: Texts = ()
    amax: float | None = None
    seed: int = 0
    reference: str | None = None
    dump: Path | None = None
    weight_only: bool = False
    requantize: bool = False
    device: str = "auto"

    @cached_property
    def columns(self) -> list[str]:
        """The metrics that `--metrics` asks to see."""
        words = [known_key(w, "--metrics", "all") for text in self.metrics for w in text.split(",")]
        every = [key for key in METRICS if self.dump or key in words or key not in NEEDS_DUMP]
        return every if "all" in words else list(dict.fromkeys(words))

    def open_subject(self) -> Subject:
        """Opens the checkpoint and its reference."""
        if self.amax is not None and not 0 < self.amax <= FLOAT32_MAX:
            raise FpqError(f"--amax must be above zero and finite in fp32, not {self.amax}.")
        checkpoint = self.open(self.path, self.stored_scale_layout)
        # A look at some other file is no comparison with the configured checkpoint's original.
        is_aside = self.path is not None and self.reference is None and not self.is_gate
        original = None if is_aside else self.open_reference(self.reference, checkpoint)
        return Subject(checkpoint, self.selection, original, self.requantize, self.amax, self.seed)


def parse_compute(device: str, backend: str | None = None, threads: int | None = None) -> Compute:
    """Checks `--device`, `--backend` and `--threads`. Ranks on one machine share its cores."""
    ranks = launch.ranks()
    if threads is not None and not 1 <= threads <= 4096:
        raise FpqError(f"threads must be from 1 to 4096, not {threads}.")
    if ranks.local_size > 1 and threads is None and not os.environ.get("FPQ_NUM_THREADS"):
        threads = max(1, default_threads() // ranks.local_size)
    backend = backend and one_of(backend, BACKENDS, "--backend")
    return Compute(device.lower(), backend, threads, ranks)
