"""Every metric, declared once. Columns, sort keys, gate limits and docs/metrics.md follow this."""

from dataclasses import dataclass
from typing import Literal

from fpq_kernels.internal import suggest
from fpqcli.errors import FpqError

Unit = Literal["value", "count", "bytes", "dB", "percent", "octaves", "ratio", "bits"]


@dataclass(frozen=True)
class Metric:
    """One figure that a row can have: its key, its unit, and which way is better."""

    name: str
    #: For a terminal column.
    heading: str
    unit: Unit
    meaning: str
    better: Literal["higher", "lower", ""] = ""
    #: It takes another pass, so it is computed only when asked for.
    on_request: bool = False


VALUES = (
    Metric("min", "min", "value", "Smallest value"),
    Metric("max", "max", "value", "Largest value"),
    Metric("mean", "mean", "value", "Mean"),
    Metric("std", "std", "value", "Population standard deviation"),
    Metric("amax", "amax", "value", "Largest magnitude"),
    Metric("l1_norm", "L1", "value", "Sum of magnitudes"),
    Metric("l2_norm", "L2", "value", "Square root of the sum of squares"),
    Metric("dynamic_range", "range", "octaves", "log2 of amax over the least nonzero magnitude"),
    Metric(
        "max_blockwise_dynamic_range",
        "block range",
        "octaves",
        "Largest dynamic_range within one of the format's blocks. Computed only when asked for",
        on_request=True,
    ),
    Metric("kurtosis", "kurtosis", "ratio", "Fourth moment over variance squared; 3 if Gaussian"),
    Metric("nonfinite", "NaN/Inf", "count", "NaN and Inf; otherwise measured as zero", "lower"),
)

SCALES = (
    Metric("block_count", "blocks", "count", "Blocks, without padding. A tile is one block"),
    Metric("zero_blocks", "zero", "count", "Blocks that decode to all zeros"),
    Metric("flushed_blocks", "flushed", "count", "Zero blocks that held data", "lower"),
    Metric("scale_inv_min", "scale min", "value", "Smallest scale"),
    Metric("scale_inv_max", "scale max", "value", "Largest scale"),
    Metric("scale_inv_mean", "scale mean", "value", "Mean scale"),
    Metric("scale_inv_std", "scale std", "value", "Population standard deviation of the scales"),
    Metric("scale_log2_std", "log2 std", "octaves", "The same of log2 of the scales"),
    Metric("global_scale_inv", "tensor scale", "value", "The tensor scale, if there is just one"),
)

#: These need the original. x is the original and q its decoded value.
ERRORS = (
    Metric("mse", "MSE", "value", "Mean of (x - q)^2", "lower"),
    Metric("sqnr_db", "SQNR dB", "dB", "10 log10 of sum(x^2) / sum((x - q)^2)", "higher"),
    Metric(
        "block_sqnr_db",
        "block dB",
        "dB",
        "-10 log10 of the mean, over nonzero blocks, of sum((x - q)^2) / sum(x^2)",
        "higher",
    ),
    Metric("max_abs_error", "max error", "value", "Largest magnitude of x - q", "lower"),
    Metric("cosine", "cosine", "ratio", "Cosine similarity; 0 if every q is zero", "higher"),
    Metric("gain", "gain", "ratio", "sum(x q) / sum(x^2); below 1, values shrink"),
    Metric("underflow_pct", "under %", "percent", "Elements with x nonzero and q zero", "lower"),
    Metric("overflow_pct", "over %", "percent", "Elements that clip", "lower"),
)

#: These need a dump. y is a layer's output, e its error once quantized, and g the loss's gradient.
OUTPUTS = (
    Metric("output_sqnr_db", "output dB", "dB", "10 log10 of sum(y^2) / sum(e^2)", "higher", True),
    Metric(
        "sensitivity",
        "sensitivity",
        "value",
        "sum((g e)^2) in one step, over the number of weights",
        "lower",
        on_request=True,
    ),
)

SIZES = (
    Metric("data_bytes", "data", "bytes", "Codes at their true width; rows end on a byte", "lower"),
    Metric("scale_bytes", "scales", "bytes", "Block scales and the tensor scale", "lower"),
    Metric(
        "padding_bytes", "padding", "bytes", "What the GEMM scale layout or the file adds", "lower"
    ),
    Metric("total_bytes", "size", "bytes", "The three together", "lower"),
    Metric("bits_per_element", "bits", "bits", "8 total_bytes / numel", "lower"),
)

#: These are of a whole model, in `fpq eval`. KL is from the original's next-token distribution.
QUALITY = (
    Metric("kl_mean", "KL", "value", "Mean KL divergence over the positions, in nats", "lower"),
    Metric("kl_stderr", "+-", "value", "Its standard error, with each sequence as one sample"),
    Metric("kl_median", "median", "value", "Median KL divergence", "lower"),
    Metric("kl_p99", "p99", "value", "99th percentile of the KL divergence", "lower"),
    Metric("kl_max", "max", "value", "Largest KL divergence", "lower"),
    Metric(
        "top1_agreement_pct", "top-1 %", "percent", "Positions with the same top token", "higher"
    ),
    Metric("perplexity", "perplexity", "value", "Perplexity on the text", "lower"),
    Metric("reference_perplexity", "original", "value", "The original's perplexity", "lower"),
    Metric("perplexity_ratio", "ratio", "ratio", "The first over the second", "lower"),
    Metric("bits_per_element", "bits", "bits", "Mean over the linear layers' weights", "lower"),
    Metric("tokens", "tokens", "count", "Positions that were run"),
    Metric("model_bytes", "size", "bytes", "All of its weight files", "lower"),
)

#: These are of a recipe, or of one layer under it. The gradients are of linear layers' weights.
TRAINING = (
    Metric("loss_gap", "loss gap", "value", "The emulated loss less the exact one", "lower"),
    Metric("loss_gap_stderr", "+-", "value", "Its standard error, with each batch as one sample"),
    Metric(
        "grad_cosine",
        "cosine",
        "value",
        "How closely one batch's gradient points the way of the exact one",
        "higher",
    ),
    Metric(
        "grad_gain",
        "gain",
        "value",
        "That gradient's length along the exact one, over the exact length",
    ),
    Metric(
        "summed_cosine",
        "sum cosine",
        "value",
        "The cosine of the sum over the batches, in which noise averages out",
        "higher",
    ),
    Metric("summed_gain", "sum gain", "value", "The gain of that sum"),
    Metric(
        "noise_ratio",
        "noise",
        "value",
        "The variance that quantization adds to the gradient, over that between batches",
        "lower",
    ),
)

GROUPS = {"Values": VALUES, "Scales": SCALES, "Error": ERRORS, "Output": OUTPUTS, "Size": SIZES}
METRICS = {metric.name: metric for group in GROUPS.values() for metric in group}
NEEDS_ORIGINAL = frozenset(metric.name for metric in ERRORS)
NEEDS_DUMP = tuple(metric.name for metric in OUTPUTS)
IDENTITY = ("name", "shape", "numel", "dtype", "format", "orientation", "origin")
#: Present in every row if any tensor comes from a dump.
DUMP_KEYS = ("step", "rank")


def known_key(name: str, where: str, *others: str) -> str:
    """Returns the metric that a user named, or one of `others`. Raises for any other name."""
    choices = [*METRICS, *others]
    if (key := name.strip().lower()) not in choices:
        raise FpqError(f"{where}: there is no metric {name!r}. {suggest(key, choices)}")
    return key
