import csv
import io
import os
import pty
import re
import stat
from pathlib import Path

import pytest

from fpqcli.render.files import json_report
from fpqcli.render.progress import ProgressBar
from support.cli import SAMPLES, error, fpq, in_subprocess, rows, saved
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")

ROLES = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
HOSTILE = [
    "[bold red]x[/]",
    "a\x1b[2Jb\x1b]0;title\x07",
    "=1+1",
    "@SUM(A1)",
    " -2+3",
    'a\nb,"c"',
    "\u202eabc",
    "权重" * 40,
]


def large_model(distinct=0):
    names = [f"model.language_model.layers.{n}.{role}.weight" for n in range(43) for role in ROLES]
    names += [
        f"a_tensor_with_a_very_long_name_that_goes_on_and_on.{chr(97 + n) * 20}"
        for n in range(distinct)
    ]
    tensors = {name: gaussian(8, 32, seed=n) for n, name in enumerate(names)}
    tensors[names[7]][0, 0] = float("nan")
    tensors[names[9]][0, 0] = 1e9
    return saved("model.safetensors", tensors | {"norm": gaussian(8)})


@pytest.mark.parametrize("distinct", [0, 26])
@pytest.mark.parametrize(
    "args",
    [
        ["stats"],
        ["stats", "--format", "nvfp4:4over6:mse:448:2d"],
        ["stats", "--orientation", "both"],
        ["stats", "--rule", "*mlp*=nvfp4", "--format", "mxfp8"],
        ["stats", "--sort", "kurtosis"],
        ["inspect"],
        ["size", "--tp", "2"],
        ["check", "--min", "sqnr_db=30"],
    ],
)
def test_the_default_view_of_300_tensors_fits_one_screen(args, distinct):
    lines = fpq(*args, large_model(distinct), status=None).output.splitlines()
    assert len(lines) <= 24, "\n".join(lines)
    # A command to paste is never wrapped.
    assert max(len(line) for line in lines if not line.startswith("  fpq ")) <= 80


def test_layers_fold_and_the_worst_tensor_is_named():
    text = fpq("stats", large_model(), "--format", "nvfp4", "--sort", "underflow_pct").stdout
    assert "layers.*.mlp.up_proj.weight" in text
    assert "layers.1.self_attn.v_proj.weight" in text


@pytest.mark.parametrize("command", ["stats", "inspect", "size"])
def test_all_lists_every_tensor_by_its_whole_name(command):
    path = large_model(2)
    text = fpq(command, path, "--all").stdout
    assert all(name in text for name in rows("inspect", path))


def on_terminal(*args, env):
    leader, follower = pty.openpty()
    done = in_subprocess(
        *args, env={"TERM": "xterm-256color", "NO_COLOR": ""} | env, stdout=follower
    )
    os.close(follower)
    assert done.returncode == 0, done.stderr
    text = os.read(leader, 1 << 16).decode()
    os.close(leader)
    return text


def test_only_a_colour_terminal_gets_escapes():
    path = saved("m.safetensors", {"[red]x": gaussian(2, 32), "\x1b[2J": gaussian(2, 32)})
    styled = on_terminal("stats", path, env={})
    assert "\x1b[1m" in styled
    assert "[red]x" in styled
    assert "\x1b[2J" not in styled
    assert "\x1b" not in on_terminal("stats", path, env={"NO_COLOR": "1"})
    assert fpq("stats", SAMPLES / "activations.safetensors").output.isascii()


def test_names_stay_text():
    x = gaussian(2, 32)
    x[0, 0] = float("nan")
    path = saved("m.safetensors", dict.fromkeys(HOSTILE, x))
    for args in (["stats", "--all", "--block", "0"], ["stats"], ["inspect"], ["size"], ["check"]):
        text = fpq(*args, path, status=None).output
        assert text.replace("\n", "").isprintable()
        assert "[bold red]x[/]" in text
    assert set(
        rows("stats", path, "--format", "nvfp4", "--output", "r.csv", "--dump-blocks", "b.csv")
    ) == set(HOSTILE)
    for name in ("r.csv", "b.csv"):
        with Path(name).open(encoding="utf-8", newline="") as file:
            found = {row["name"] for row in csv.DictReader(file)}
        assert {"'=1+1", "'@SUM(A1)", "' -2+3", 'a\\nb,"c"'} <= found
    assert list(rows("stats", path, "--format", "nvfp4", "--tensor", HOSTILE[0])) == HOSTILE[:1]
    assert in_subprocess("inspect", path, env={"PYTHONIOENCODING": "ascii"}).returncode == 0


def test_an_output_never_replaces_an_input():
    path = Path(saved("dir/model.safetensors", {"w": gaussian(2, 32)}))
    Path("dir/config.json").write_text("{}")
    Path("link.json").symlink_to(path)
    os.link(path, "hard.safetensors")
    before = path.read_bytes()
    for flag, target in (
        ("--dump-blocks", path),
        ("--dump-blocks", "hard.safetensors"),
        ("--output", "link.json"),
        ("--output", "dir/../dir/config.json"),
    ):
        assert re.search("never writes over|a model.s files", error("stats", "dir", flag, target))
    other = saved("other.safetensors", {"w": gaussian(2, 32)})
    refusal = error("stats", other, "--reference", "dir", "--dump-blocks", path)
    assert re.search("never writes over|a model.s files", refusal)
    assert path.read_bytes() == before


def test_a_bad_output_is_refused_before_the_work():
    assert "must end in .json, .csv or .html" in error("stats", "absent", "--output", "r.txt")
    assert "no folder" in error("stats", "absent", "--output", "no/r.json")
    assert "twice" in error("stats", "absent", "--output", "r.json", "--dump-blocks", "./r.json")


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def fail(stream, _):
        stream.write("partial")
        raise OSError(28, "No space left on device")

    path = saved("m.safetensors", {"w": gaussian(2, 32)})
    Path("r.json").write_text("old")
    Path("r.json").chmod(0o640)
    with monkeypatch.context() as patch:
        patch.setattr(json_report, "write_report", fail)
        assert "r.json: cannot write it (No space left" in error(
            "stats", path, "--output", "r.json"
        )
    assert Path("r.json").read_text() == "old"
    assert sorted(p.name for p in Path().iterdir()) == [".git", "m.safetensors", "r.json"]
    fpq("stats", path, "--output", "r.json")
    assert stat.S_IMODE(Path("r.json").stat().st_mode) == 0o640


def test_a_long_run_shows_progress_and_a_short_one_does_not():
    stream, times = io.StringIO(), iter([0, 0.5, 6, 7, 12])
    with ProgressBar(stream, clock=lambda: next(times)) as progress:
        for _ in range(4):
            progress(25, 100)
    assert (
        stream.getvalue()
        == "measured 50% of 100 elements in 6 s\nmeasured 100% of 100 elements in 12 s\n"
    )


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    stream, times = io.StringIO(), iter([0, 2])
    stream.isatty = lambda: True
    with ProgressBar(stream, clock=lambda: next(times)) as progress:
        progress(40, 100)
    assert "40%" in stream.getvalue()
