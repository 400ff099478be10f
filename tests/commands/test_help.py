"""Help, completion, the short flags, and `~`."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import fpqcli
from fpqcli.main import app
from support.cli import SAMPLES, error, fpq, report, saved
from support.models import language_model, save_language_model, write_text
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")
COMMANDS = list(typer.main.get_command(app).commands)
MODEL = SAMPLES / "model.safetensors"


def examples(command):
    return [shlex.split(x) for x in re.findall(r"^ +fpq (.*)$", fpq(command, "-h").stdout, re.M)]


def test_every_command_is_listed_under_a_question_and_has_examples():
    groups = re.findall(r"^\S.*\?\n((?:  .*\n)+)", fpq("--help").stdout, re.M)
    listed = [re.findall(r"^  ([a-z]+)  ", group, re.M) for group in groups]
    assert sorted(name for names in listed for name in names) == sorted(COMMANDS)
    assert ["inspect", "stats", "size"] in listed
    for command in COMMANDS:
        assert [words[0] for words in examples(command)] in ([command] * 2, [command] * 3)


@pytest.mark.exhaustive
def test_the_examples_run():
    save_language_model(language_model(), "model")
    write_text("sample.txt", 100)
    fpq("quantize", "model", "--format", "nvfp4", "-o", "quantized")
    shutil.copytree("quantized", "other-quantized")
    first = ["capture", "plan", "quantize"]  # The others read what these write.
    for command in dict.fromkeys([*first, *COMMANDS]):
        for words in examples(command) if command != "selftest" else ():
            fpq(*words)
            for file in ("fpq.toml", "fpq-baseline.json"):
                Path(file).unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("fpq in", ["inspect", "init"]),
        ("fpq check --upd", ["--update-baseline"]),
        ("fpq stats --orientation c", ["columnwise"]),
        ("fpq stats --metrics mse,sq", ["mse,sqnr_db"]),
        ("fpq stats --format nvfp4:rh", ["nvfp4:rht"]),
        ("fpq lint --engine v", ["vllm"]),
        ("fpq lint --ignore tp", ["tp-split"]),
    ],
)
def test_a_shell_completes_commands_flags_and_values(line, offered):
    words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    result = CliRunner().invoke(app, env=words | {"_FPQ_COMPLETE": "complete_bash"})
    assert result.stdout.split() == offered


def test_quiet_prints_only_failures_and_what_was_not_looked_at():
    assert fpq("stats", MODEL, "-q", "-o", "r.json").output == ""
    assert Path("r.json").read_text() == fpq("stats", MODEL, "-q", "--json").stdout
    failed = fpq("check", MODEL, "-q", "--min", "sqnr_db=25", status=1)
    assert failed.stdout == ""
    assert "below the minimum of 25" in " ".join(failed.stderr.split())
    assert "--reference" in fpq("lint", SAMPLES / "mixed", "-q").stderr


@pytest.mark.parametrize("flag", ["-o r.xml", "-or.xml", "-qo r.xml", "--output=r.xml"])
def test_a_wrong_flag_voids_an_earlier_verdict_however_its_file_is_named(flag):
    fpq("check", MODEL, "--min", "sqnr_db=1", *flag.split())
    assert "<error" not in Path("r.xml").read_text()
    fpq("check", MODEL, "--no-such-flag", *flag.split(), status=2)
    assert "<error" in Path("r.xml").read_text()


def test_a_tilde_is_the_home_folder_in_every_path(workdir, monkeypatch):
    monkeypatch.setenv("HOME", str(home := workdir / "home"))
    saved(home / "m.safetensors", {"w": gaussian(4, 32)})
    (home / "c.toml").write_text('checkpoint = "~/m.safetensors"\n')
    fpq("stats", "--config=~/c.toml", "--output=~/r.json", "--dump-blocks=~/b.json")
    fpq("check", "~/m.safetensors", "--baseline=~/base.json", "--update-baseline", "-o~/r.xml")
    fpq("diff", "~/m.safetensors", "~/m.safetensors")
    fpqcli.stats(config="~/c.toml", output=["~/api.csv"], reference="~/m.safetensors")
    written = {"r.json", "b.json", "base.json", "r.xml", "api.csv"}
    assert {file.name for file in home.iterdir()} == {"m.safetensors", "c.toml", *written}
    assert "this is an input" in error("stats", "--config=~/c.toml", "--output=~/c.toml")


def test_a_tilde_that_names_no_user_is_part_of_the_name():
    saved("~no-such-user.safetensors", {"w": gaussian(4, 32)})
    assert report("inspect", "~no-such-user.safetensors")["tensors"][0]["name"] == "w"
