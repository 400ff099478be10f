import pytest

from fpq_kernels.formats import FormatError, parse_format


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("NVFP4", "nvfp4"),
        ("mxfp8:e4m3:rceil", "mxfp8"),
        ("MXFP8:2D:Floor:E5M2", "mxfp8:e5m2:floor:2d"),
        ("nvfp4:448:2d:mse:4over6", "nvfp4:4over6:mse:448:2d"),
        ("nvfp4:4over6:mae:256", "nvfp4:4over6"),
        ("nvfp4:sr:rht:sr", "nvfp4:rht:sr"),
        ("fp8:128x128:pow2", "fp8:pow2:128x128"),
    ],
)
def test_any_case_and_order_gives_the_standard_spelling(spelling, name):
    assert parse_format(spelling).name == name


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        ("mxpf8", "unknown format 'mxpf8'. Did you mean 'mxfp8'"),
        ("", "Choose from: mxfp8, mxfp6, mxfp4, nvfp4, fp8"),
        ("mxfp8:flor", "Did you mean 'floor'"),
        ("mxfp4:2d", "mxfp4 has no option '2d'"),
        ("nvfp4:", "no option ''"),
        ("mxfp8:floor:ceil", "'floor' and 'ceil' cannot go together"),
        ("mxfp8:e4m3:e5m2", "'e4m3' and 'e5m2' cannot"),
        ("nvfp4:2d:1x32", "'2d' and '1x32' cannot"),
        ("nvfp4:rowscaled:2d", "'2d' and 'rowscaled' cannot"),
        ("nvfp4:rowscaled:rht", "'rowscaled' and 'rht' cannot"),
        ("nvfp4:rowscaled:sr", "'rowscaled' and 'sr' cannot"),
        ("nvfp4:4over6:rht", "'4over6' and 'rht' cannot"),
        ("nvfp4:4over6:sr", "'4over6' and 'sr' cannot"),
        ("nvfp4:mse", "'mse' needs '4over6'"),
        ("nvfp4:448", "'448' needs '4over6'"),
        ("fp8:row:1x128", "'row' and '1x128' cannot"),
    ],
)
def test_a_bad_format_is_refused_by_name(spelling, cause):
    with pytest.raises(FormatError, match=cause):
        parse_format(spelling)
