"""Records a release, in a new folder beside this file. Run it with that release installed:

    PYTHONPATH=tests python tests/promises/record.py

A recorded folder is never changed afterwards, unless a release corrects a wrong result.
"""

import gzip
import json
import shutil
import tempfile
from contextlib import chdir
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

import fpqcli
from promises import observing
from support.models import language_model, save_language_model, write_text

STORING = (
    "capture model --text text.txt --steps 2 --length 16 --max-tokens 8 --output dump",
    "check model --baseline baseline.json --update-baseline",
    "plan model --dump dump --bits 6 --output plan.toml",
    "quantize model --config plan.toml --dump dump --output quantized",
    "quantize model --format nvfp4 --method gptq --calibrate long.txt --output smoothed",
    "eval model --tokens ids.npy --format nvfp4 --weight-only "
    "--baseline eval.json --update-baseline",
)


def write_watch_log(model, ids):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with fpqcli.watch(model, "log", optimizer=optimizer, include="*.down_proj", formats="nvfp4"):
        for batch in ids[:3, None]:
            model(batch, labels=batch).loss.backward()
            optimizer.step()


def main():
    folder = Path(__file__).with_name(metadata.version("fpqcli"))
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        save_language_model(language_model(num_hidden_layers=1), "model")
        write_text("text.txt", 64)
        ids = write_text("long.txt", 768).view(-1, 48)
        np.save("ids.npy", ids.numpy())
        write_watch_log(language_model(num_hidden_layers=1).train(), ids)
        for command in STORING:
            result = observing.fpq(command)
            assert result.exit_code == 0, result.output
        for text in Path().glob("*.txt"):
            text.unlink()
        shutil.copytree(".", folder)
        observed = {
            "flags": observing.flags(),
            "signatures": observing.signatures(),
            "kernels": observing.kernel_results(),
            "runs": {command: observing.run(command) for command in observing.RUNS},
        }
    text = json.dumps(observed, indent=1).encode()
    (folder / "observed.json.gz").write_bytes(gzip.compress(text, mtime=0))


if __name__ == "__main__":
    main()
