"""Runs the command, in this process or in its own."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer.testing
from safetensors.torch import save_file
from typer.testing import CliRunner

from fpqcli.main import app

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "sample_checkpoints"

# Describing every command again takes longer than most of the thousands of runs do.
typer.testing._get_command = functools.cache(typer.main.get_command)


def fpq(*args, status=0):
    result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
    assert status is None or result.exit_code == status, result.output
    return result


def report(*args, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(fpq(*args, "--json", status=status).stdout, parse_constant=refuse)


def rows(*args):
    """By name, where there is one row for each."""
    tensors = report(*args)["tensors"]
    assert len({row["name"] for row in tensors}) == len(tensors)
    return {row["name"]: row for row in tensors}


def error(*args):
    """The message of a run that must fail cleanly."""
    result = fpq(*args, status=2)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ")
    assert result.stderr.count("\n") == 1
    assert "--debug" not in result.stderr
    return result.stderr


def codes(document):
    return [finding["code"] for finding in document["findings"]]


def saved(path, tensors, **metadata):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, path, metadata or None)
    return path


def in_subprocess(*args, before="", after="", env=None, **options):
    """`before` and `after` are Python to run around the command."""
    body = ["from fpqcli.__main__ import run", "try: run()", f"finally: {after or 'pass'}"]
    script = "\n".join(["import sys", before, *body])
    command = [sys.executable, "-c", script, *map(str, args)]
    options.setdefault("stdout", subprocess.PIPE)
    return subprocess.run(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | (env or {}), **options
    )


def peak_megabytes(*args):
    after = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], file=sys.stderr)"
    done = in_subprocess(*args, after=after, stdout=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return int(done.stderr.split()[-1]) / 1024


def assert_same_rows(found, expected):
    """Counts exactly, and sums to about 1e-6."""
    for a, b in zip(found["tensors"], expected["tensors"], strict=True):
        for key, value in b.items():
            close = pytest.approx(value, rel=2e-6, abs=0) if isinstance(value, float) else value
            assert a[key] == close, (b["name"], key)
