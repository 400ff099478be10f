"""Programs that were written against a release keep working, and what it stored still opens.

Each folder here is what `record.py` saved with that release. Later code may add flags, keywords
and keys, and may reword messages. It may not remove or change the rest.
"""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from promises import observing

RELEASES = {
    file.parent: json.loads(gzip.decompress(file.read_bytes()))
    for file in sorted(Path(__file__).parent.glob("*/observed.json.gz"))
}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
#: Text for people, and what depends on the machine.
FREE_KEYS = {"message", "meaning", "reason", "backend", "noise_floor_kl"}
#: Figures that a release got wrong. CHANGELOG.md lists each correction.
CORRECTED_KEYS = {"kl_stderr", "hot_channels", "changes"}


def broken(today, released, where="", tolerance=2e-5):
    """Yields each place at which today's value does not hold all that the released one did."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            if key not in today:
                yield f"{where}/{key} is gone"
            elif key not in FREE_KEYS | CORRECTED_KEYS:
                yield from broken(today[key], value, f"{where}/{key}", tolerance)
    elif isinstance(released, list) and isinstance(today, list) and len(today) == len(released):
        for index, pair in enumerate(zip(today, released, strict=True)):
            yield from broken(*pair, f"{where}/{index}", tolerance)
    elif today != (pytest.approx(released, tolerance) if type(released) is float else released):
        yield f"{where} was {released!r}, and is {today!r}"


@pytest.fixture
def released(release, workdir):
    shutil.copytree(release, workdir, dirs_exist_ok=True)
    return RELEASES[release]


def test_a_lost_key_or_a_changed_figure_is_noticed():
    before = {"rows": [{"a": 1.0, "b": 2, "message": "x"}]}
    assert list(broken({"rows": [{"a": 1.0, "b": 2, "message": "y", "new": 0}]}, before)) == []
    assert list(broken({"rows": [{"a": 1.001, "message": "x"}]}, before)) == [
        "/rows/0/a was 1.0, and is 1.001",
        "/rows/0/b is gone",
    ]


@each_release
def test_every_flag_is_still_taken_and_no_new_one_is_required(released):
    today = observing.flags()
    assert list(broken(today, released["flags"])) == []
    commands = {key.split()[0] for key in released["flags"]}
    added = (key for key in today.keys() - released["flags"].keys() if key.split()[0] in commands)
    # The spellings of one option share a record, so a new spelling of an old option is no demand.
    old = {id(today[key]) for key in released["flags"]}
    assert [key for key in added if today[key]["required"] and id(today[key]) not in old] == []


@each_release
def test_every_call_is_still_taken_and_no_new_parameter_is_required(released):
    today = observing.signatures()
    assert list(broken(today, released["signatures"])) == []
    for name, parameters in released["signatures"].items():
        added = (about for key, about in today[name].items() if key not in parameters)
        assert all(about is True or "optional" in about for about in added), name


@each_release
def test_the_kernels_give_the_same_bytes_and_figures(released):
    assert list(broken(observing.kernel_results(), released["kernels"])) == []


@pytest.mark.parametrize(
    ("release", "command"),
    [
        pytest.param(folder, command, id=f"{folder.name}: {command}")
        for folder, observed in RELEASES.items()
        for command in observed["runs"]
    ],
)
def test_a_run_on_what_was_stored_gives_the_same_status_and_json(released, command):
    # The upgrade step for the default method, which CHANGELOG.md gives.
    upgrade = " --method nearest" * command.startswith(("plan", "quantize"))
    today, before = (
        observing.run(command + upgrade * ("--method" not in command)),
        released["runs"][command],
    )
    if command.startswith("quantize") and "engines" in before["json"]:  # A yes now takes evidence.
        del before["json"]["engines"]
    if command == "formats":  # A later release may list more.
        known = {row["format"] for row in before["json"]["formats"]}
        today["json"]["formats"] = [r for r in today["json"]["formats"] if r["format"] in known]
    # A model's products are summed in another order on another processor.
    assert list(broken(today, before, tolerance=1e-3 if command.startswith("eval") else 2e-5)) == []


@each_release
@pytest.mark.usefixtures("released")
def test_a_stored_plan_and_dump_write_the_same_tensors():
    result = observing.fpq(
        "quantize model --config plan.toml --dump dump --method nearest --output again"
    )
    assert result.exit_code == 0, result.output
    today, before = (
        {name: observing.digest(t) for name, t in load_file(f"{folder}/model.safetensors").items()}
        for folder in ("again", "quantized")
    )
    assert today == before
