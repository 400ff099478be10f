"""fpq's bytes against digests of the reference implementations'. These run in any clone."""

import json
from functools import cache

import pytest
from safetensors.torch import load_file

from fpq_kernels import quantize
from fpq_kernels.formats import FAMILIES, parse_format
from support.golden import DIGESTS, digest, digests_of
from support.tensors import assert_same_bits

INPUTS = load_file(DIGESTS / "inputs.safetensors")
#: A line of `digests` has a format, an input, a digest, and the outputs that the digest covers.
OUTPUTS = json.loads((DIGESTS / "outputs.json").read_text())


def outputs_of(x, fmt, fields, backend):
    @cache
    def run(columnwise, layout):
        # Transformer Engine rotates only the columnwise copy.
        spelling = fmt if columnwise else fmt.removesuffix(":rht")
        results = quantize(x, spelling, columnwise=columnwise, scale_layout=layout, backend=backend)
        return dict(zip(("data", "scale", "amax"), results, strict=True))

    def output(field):
        name, _, layout = field.removeprefix("col_").partition("_")
        return run(field.startswith("col_"), layout or "compact")[name]

    return {field: output(field) for field in fields}


@pytest.mark.parametrize("file", OUTPUTS)
def test_bytes_match_the_reference_implementation(backend, file):
    for fmt, case, expected, *fields in map(str.split, OUTPUTS[file]["digests"]):
        outputs = outputs_of(INPUTS[case], fmt, fields, backend)
        assert digest(file, fmt, outputs) == expected, f"{fmt} of {case}"


def test_a_scale_for_each_row_matches_blocks_of_128_where_a_row_is_one_block(backend):
    for fmt, case, expected, *fields in map(str.split, OUTPUTS["te_fp8_block"]["digests"]):
        if "1x128" in fmt and case.startswith("gauss"):
            outputs = outputs_of(INPUTS[case], fmt.replace("1x128", "row"), fields, backend)
            assert digest("te_fp8_block", fmt, outputs) == expected, f"{fmt} of {case}"


def test_every_option_that_a_reference_implements_has_a_digest():
    formats = {line.split()[0] for file in OUTPUTS.values() for line in file["digests"]}
    names = [parse_format(fmt).name.split(":") for fmt in formats]
    covered = {(name[0], word) for name in names for word in name}
    wanted = {(name, name) for name in FAMILIES}
    wanted |= {(name, o.name) for name, f in FAMILIES.items() for o in f.options if o.changes}
    searches = {("nvfp4", "search"), ("mxfp4", "search")}  # No other implementation has these.
    own = {(name, word) for name in ("mxfp8", "mxfp6", "mxfp4") for word in ("rht", "sr")}
    own |= {("nvfp4", "sr"), ("nvfp4", "1x32"), ("fp8", "row")}
    assert wanted - covered == {*own, *searches, ("nvfp4", "ue5m3")}  # test_ue5m3.py has the last.


def test_the_digests_are_those_of_the_golden_files(conformance):
    inputs, outputs = digests_of(conformance)
    assert outputs == OUTPUTS
    assert inputs.keys() == INPUTS.keys()
    for case, x in inputs.items():
        assert_same_bits(INPUTS[case], x, case)
