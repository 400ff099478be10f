"""The reference implementations' outputs, and the digests of them that the repository holds.

To rewrite tests/kernels/digests from the conformance folder, which never runs fpq:

    python tests/support/golden.py CONFORMANCE_DIR
"""

import hashlib
import json
import sys
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

DIGESTS = Path(__file__).parents[1] / "kernels" / "digests"

MX = {
    "e4m3": "mxfp8",
    "e5m2": "mxfp8:e5m2",
    "e2m3": "mxfp6",
    "e3m2": "mxfp6:e3m2",
    "e2m1": "mxfp4",
}


def spelled(prefix):
    return lambda variant: ":".join([prefix, *(w for w in variant.split("_") if w != "1d")])


#: For each golden file, a function from the name of a variant to fpq's format.
FILES = {
    "te_mxfp8": spelled("mxfp8"),
    "te_mxfp8_nonfinite": spelled("mxfp8"),
    "te_nvfp4": spelled("nvfp4"),
    "te_fp8_current": spelled("fp8"),
    "te_fp8_block": spelled("fp8"),
    "ocp_floor": lambda variant: f"{MX[variant]}:floor",
    "torchao_main_rceil": MX.get,
}

_TE = "Transformer Engine, commit d0067d0da"
#: What made each golden file. All of them ran on a CPU, with torch 2.13.0.
ORIGINS = {
    "te_mxfp8": f"{_TE}: the C++ references of test_cast_mxfp8.cu and test_swizzle.cu",
    "te_mxfp8_nonfinite": f"{_TE}: the C++ reference of test_cast_mxfp8.cu. NaN codes become 0x7F",
    "te_nvfp4": f"{_TE}: NVFP4QuantizerRef, and the C++ reference of test_swizzle.cu",
    "te_fp8_current": f"{_TE}: ref_per_tensor_cs.py",
    "te_fp8_block": f"{_TE}: blockwise_quantizer_reference.py",
    "ocp_floor": "gfloat 0.5.2: compute_scale_amax and encode_block, in fp64",
    "torchao_main_rceil": "torchao, commit 36027d82d: to_mx with RCEIL",
    "torchao_mx": "torchao 0.18.0: to_mx. It mis-scales blocks of scale byte 0, which are zeroed",
}
#: The inputs that the repository holds. Between them they have every dtype and kind of hard case.
HELD = (
    "boundary_fp32",
    "gauss_bf16",
    "gauss_fp16",
    "huge_fp32",
    "nonfinite_bf16",
    "pad48x96_bf16",
    "subnormal_bf16",
    "ties_mx_bf16",
    "ties_nv_inexact_fp32",
    "zeroblk_bf16",
)


def cases(conformance, file):
    """Lists the name, the input, the variant and the outputs of each case in a golden file."""
    arrays = load_file(conformance / "golden" / f"{file}.safetensors")
    found = defaultdict(dict)
    for key, array in arrays.items():
        if key.count("/") == 2:
            case, variant, field = key.split("/")
            found[case, variant][field] = array
    assert found
    return [(case, arrays[f"{case}/x"], variant, found[case, variant]) for case, variant in found]


def digest(file, fmt, outputs):
    """Returns the start of a SHA-256 of the outputs' names, shapes and bytes."""
    sha = hashlib.sha256()
    for field, array in sorted(outputs.items()):
        data = array.contiguous().view(torch.uint8)
        if field.endswith("data") and "nonfinite" in file:
            dtype = torch.float8_e5m2 if "e5m2" in fmt else torch.float8_e4m3fn
            data = data.masked_fill(data.view(dtype).float().isnan(), 0x7F)
        if field == "data" and file == "torchao_mx":
            sound = outputs["scale"].view(torch.uint8) != 0
            data = data * sound.repeat_interleave(data.shape[1] // sound.shape[1], dim=1)
        sha.update(f"{field} {list(array.shape)}".encode() + data.numpy().tobytes())
    return sha.hexdigest()[:16]


def digests_of(conformance):
    """Returns the held inputs, and for each golden file its origin and a line for each digest."""
    inputs, files = {}, {}
    for file, origin in ORIGINS.items():
        lines = []
        for case, x, variant, outputs in cases(conformance, file):
            rule, _, element = variant.partition("_")
            if case not in HELD or (file == "torchao_mx" and rule not in ("ceil", "even")):
                continue
            fmt = f"{MX[element]}:{rule}" if file == "torchao_mx" else FILES[file](variant)
            assert torch.equal(inputs.setdefault(case, x).view(torch.uint8), x.view(torch.uint8))
            lines.append(" ".join([fmt, case, digest(file, fmt, outputs), *sorted(outputs)]))
        files[file] = {"origin": origin, "digests": sorted(lines)}
    return inputs, files


if __name__ == "__main__":
    inputs, files = digests_of(Path(sys.argv[1]))
    save_file(inputs, DIGESTS / "inputs.safetensors")
    (DIGESTS / "outputs.json").write_text(json.dumps(files, indent=1) + "\n")
