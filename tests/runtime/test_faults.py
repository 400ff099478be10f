"""Interrupts, closed pipes, full disks and files that go bad, in a process of fpq's own."""

import errno
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import error, fpq, in_subprocess, saved
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")

MODEL = "m/model.safetensors"
OUTPUTS = "--output", "old.json", "--output", "new.csv"
COMMANDS = {
    "stats": ("stats", "m", *OUTPUTS),
    "check": ("check", "m", "--baseline", "b.json", "--update-baseline", *OUTPUTS),
    "lint": ("lint", "m", *OUTPUTS),
    "quantize": ("quantize", "m", "--format", "nvfp4", "--output", "out"),
}
every_command = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
#: With no least size for the work, even two small tensors go to two children.
FORKING = (
    "import os, fpqcli.runtime.parallel as parallel\n"
    "os.environ['FPQ_NUM_THREADS'], parallel._FORK_COST = '2', 1\n"
)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc or /dev/full")


@pytest.fixture(autouse=True)
def model(workdir):
    saved(MODEL, {f"layers.{n}.mlp.down_proj.weight": gaussian(256, 512, seed=n) for n in range(2)})
    Path("m/config.json").write_text('{"model_type": "llama"}')
    Path("old.json").write_text("old")


def assert_nothing_written():
    assert sorted(path.name for path in Path().iterdir()) == [".git", "m", "old.json"]
    assert Path("old.json").read_text() == "old"


def assert_failed_cleanly(done, words):
    assert (done.returncode, done.stdout or "") == (2, ""), done.stderr
    assert done.stderr.startswith("error: ")
    assert done.stderr.count("\n") == 1
    assert words in done.stderr
    assert_nothing_written()


def after_mapping(action):
    """Python that does this each time that a tensor has been mapped, before it is touched."""
    return (
        "import os, signal\n"
        "from fpqcli.checkpoints.containers.files import LocalFile\n"
        "real, parent = LocalFile.map, os.getpid()\n"
        "def mapped(*args):\n"
        "    pages = real(*args)\n"
        f"    {action}\n"
        "    return pages\n"
        "LocalFile.map = mapped"
    )


@every_command
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_writing_leaves_nothing(command, number):
    before = (
        "import os, signal\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"os.fsync = lambda _: os.kill(os.getpid(), {int(number)})"
    )
    done = in_subprocess(*command, before=before)
    assert (done.returncode, done.stdout, done.stderr) == (128 + number, "", "")
    assert_nothing_written()


def test_a_signal_during_start_up_gives_no_traceback():
    before = (
        "from signal import raise_signal\n"
        "sys.addaudithook(lambda e, a: e == 'import' and a[0] == 'typer' and raise_signal(15))"
    )
    done = in_subprocess(*COMMANDS["check"], before=before)
    assert (done.returncode, done.stderr) == (143, "")


@linux_only
def test_a_signal_ends_the_children_too():
    # A child that lived on would hold the pipes open, and this test with them.
    before = FORKING + after_mapping("os.kill(parent, signal.SIGTERM); signal.pause()")
    assert in_subprocess(*COMMANDS["stats"], before=before, timeout=60).returncode == 143
    assert_nothing_written()


@linux_only
def test_a_child_that_is_killed_is_an_error():
    before = FORKING + after_mapping("os.getpid() != parent and os.kill(os.getpid(), 9)")
    assert_failed_cleanly(in_subprocess(*COMMANDS["check"], before=before), "a worker was killed")


@linux_only
@pytest.mark.parametrize("command", ["stats", "lint"])
def test_children_give_the_same_report(command):
    before = FORKING + after_mapping("assert os.getpid() != parent")
    done = in_subprocess(command, "m", "--json", before=before)
    assert done.stdout == fpq(command, "m", "--json").stdout, done.stderr


@every_command
@pytest.mark.parametrize("start", ["", FORKING], ids=["alone", "forked"])
def test_a_file_that_shrinks_under_its_mapping(command, start):
    before = start + after_mapping(f"os.truncate({MODEL!r}, 4096)")
    assert_failed_cleanly(
        in_subprocess(*command, before=before), "it shrank while it was being read"
    )


def test_a_file_that_is_rewritten_during_the_run():
    before = after_mapping(f"os.utime({MODEL!r}, (1, 1))")
    assert_failed_cleanly(in_subprocess(*COMMANDS["check"], before=before), "it changed while")


@every_command
def test_a_full_disk(command):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

    assert_failed_cleanly(in_subprocess(*command, preexec_fn=limit), "cannot write")


@linux_only
def test_a_full_disk_under_standard_output():
    with Path("/dev/full").open("w") as full:
        assert_failed_cleanly(in_subprocess("stats", "m", "--json", stdout=full), "No space left")


@pytest.mark.parametrize(
    ("args", "status"),
    [
        (("stats", "m", "--block", "all", "--json", "--exclude", "warns"), 0),
        (("check", "m", "--min", "sqnr_db=99", "--exclude", "warns"), 1),
        (("lint", "m"), 0),
        (("lint", "absent"), 2),
    ],
)
def test_closed_pipes_change_no_exit_status(args, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "fpqcli", *args], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == status


@every_command
@pytest.mark.parametrize("fault", [errno.EACCES, errno.EIO])
def test_an_unreadable_shard(command, fault, monkeypatch):
    saved("m/other.safetensors", {"w": gaussian(4, 32)})
    files = {"w": "other.safetensors", "layers.0.mlp.down_proj.weight": "model.safetensors"}
    Path("m/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    real = os.open

    def failing(path, *args, **kwargs):
        if str(path) == MODEL:
            raise OSError(fault, os.strerror(fault))
        return real(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", failing)
    assert f"{MODEL}: cannot read it ({os.strerror(fault)})" in error(*command)
    assert_nothing_written()
