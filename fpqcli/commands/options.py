"""Every flag and argument of the command line, declared once under the name of its field.

A request lists the options that its command takes. Their types and defaults are those of its
fields, so the command and the Python function cannot come to differ.
"""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from inspect import Parameter, Signature
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import typer

from fpqcli.commands.completion import completer

_SHORT = {"--output": ["-o"], "--quiet": ["-q"]}


class Flag(NamedTuple):
    """How an option is spelt and explained. One with no `spelling` is a positional argument."""

    spelling: str
    metavar: str | None
    help: str
    min: int | None = None
    max: int | None = None

    def parameter(self, name: str, kind: Any, default: Any) -> Parameter:
        """The parameter from which Typer makes this option, for a field of that type."""
        shown: dict[str, Any] = {"metavar": self.metavar, "help": self.help, "show_default": False}
        info = typer.Argument(**shown)
        if self.spelling:
            spellings = *_SHORT.get(self.spelling, ()), self.spelling
            shown["autocompletion"] = completer(name)
            info = typer.Option(*spellings, min=self.min, max=self.max, **shown)
        if get_origin(kind) is Sequence:
            kind = list[get_args(kind)[0]] | None  # type: ignore[misc]
        default = Parameter.empty if default is MISSING else None if default == () else default
        return Parameter(
            name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info]
        )


#: These are about how a result is shown, so no request has them.
DISPLAY = ("everything", "as_json", "debug", "quiet")

_PATH = (
    "A checkpoint file, shard index, folder or hf://org/model. Default: the configuration's, else "
    "the one in this folder."
)
_FORMATS = "Repeated or comma-separated; see `fpq formats`. Default: mxfp8,nvfp4."
_LAYOUTS = "compact, padded or swizzled, where the file does not say."
_REQUANTIZE = "With no original, simulate other formats on the decoded values."

#: The options that several commands share. A command declares its own beside its list.
SHARED = {
    "path": Flag("", "PATH", _PATH),
    "formats": Flag("--format", "FORMAT", _FORMATS),
    "tensors": Flag("--tensor", "GLOB", "Only tensors that match. Repeatable."),
    "exclude": Flag("--exclude", "GLOB", "Leave out tensors that match. Repeatable."),
    "rules": Flag("--rule", "GLOB=FORMAT", "A format, or skip, for matches. The first rule wins."),
    "orientation": Flag("--orientation", "WAY", "rowwise (default), columnwise or both."),
    "reference": Flag("--reference", "ORIGINAL", "The checkpoint that this one is compared with."),
    "dump": Flag("--dump", "DIR", "Layer inputs and gradients, from `fpq capture`."),
    "calibrate": Flag("--calibrate", "FILE", "Get the inputs by running this text, or `self`."),
    "column": Flag("--column", "NAME", "The field of a record that has its text or its chat."),
    "steps": Flag("--steps", "N", "The most sequences to run. Default: 16.", min=1),
    "length": Flag("--length", "N", "Tokens in a sequence. Default: 512.", min=2),
    "kv_cache": Flag("--kv-cache", "FORMAT", "fp8: calibrate scales for the KV cache."),
    "engines": Flag(
        "--engine", "NAME", "transformers, vllm, sglang, trtllm or llama.cpp. Repeatable."
    ),
    "method": Flag(
        "--method",
        "METHOD",
        "nearest, search or gptq. Default: gptq with --calibrate, else search.",
    ),
    "weight_only": Flag("--weight-only", None, "Leave the dump's inputs in high precision."),
    "requantize": Flag("--requantize", None, _REQUANTIZE),
    "stored_scale_layout": Flag("--stored-scale-layout", "LAYOUT", _LAYOUTS),
    "amax": Flag("--amax", "VALUE", "Fix the tensor scale, to see what a stale range clips."),
    "metrics": Flag("--metrics", "KEYS", "The columns to show, comma-separated, or all."),
    "sort": Flag("--sort", "KEY", "Order rows by this, worst first."),
    "seed": Flag("--seed", "N", "For stochastic rounding. Default: 0."),
    "device": Flag("--device", "DEVICE", "auto (default), cpu, cuda or cuda:N."),
    "backend": Flag("--backend", "NAME", "cpu, triton or reference. Default: the fastest."),
    "threads": Flag("--threads", "N", "Default: every core allowed.", 1, 4096),
    "config": Flag("--config", "FILE", "Default: the nearest fpq.toml or pyproject.toml."),
    "folder": Flag("--output", "DIR", "The folder to write."),
    "force": Flag("--force", None, "Replace an earlier result in that folder."),
    "everything": Flag("--all", None, "List everything, not one screenful."),
    "as_json": Flag("--json", None, "Print one JSON document."),
    "quiet": Flag("--quiet", None, "Print only failures and warnings."),
    "debug": Flag("--debug", None, "Show a traceback for an error."),
}


def signature_of(request: Any, display: str, flags: Mapping[str, Flag]) -> Signature:
    """The signature from which Typer reads the options of a request, and those of `display`."""
    kinds: dict[str, tuple[Any, Any]] = dict.fromkeys(DISPLAY, (bool, False))
    kinds |= {field.name: (field.type, field.default) for field in fields(request)}
    listed = ", ".join(getattr(request, "suffixes", ())).replace(".xml", "JUnit .xml")
    output = Flag("--output", "FILE", f"Also write a file: {listed}. Repeatable.")
    flags = {**SHARED, "output": output, **flags}
    names = f"{request.options} {display} debug".split()
    return Signature([flags[name].parameter(name, *kinds[name]) for name in names])
