import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import nanobind
import pytest

from support.tensors import FORMATS

TESTS = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout.strip()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(
    sys.platform != "linux" or not (shutil.which("g++") and shutil.which("cmake")),
    reason="needs Linux, g++ and cmake",
)
def test_ragged_and_empty_shapes_are_clean_under_asan_and_ubsan():
    """The checked build also runs the 16-lane kernels on a processor without AVX-512."""
    build = TESTS.parent / "build" / "checked"
    run(
        "cmake",
        f"-S{TESTS.parent}",
        f"-B{build}",
        "-DFPQ_CHECKED=ON",
        "-DCMAKE_CXX_COMPILER=g++",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dnanobind_DIR={nanobind.cmake_dir()}",
    )
    run("cmake", "--build", build, "--parallel", "2")
    runtimes = [run("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": str(TESTS),
    }
    extension = next(build.glob("_native*.so"))
    sweep = TESTS / "kernels" / "sanitized_sweep.py"
    count, *words = run(sys.executable, sweep, extension, *FORMATS, env=environment).split()
    assert int(count) > 500
    if platform.machine() == "x86_64" and "avx2" in words:
        assert "avx512" in words
