"""What each figure means, in a sentence. docs/metrics.md has the formulas."""

#: These replace the declared meanings that are formulas, or that lean on the metric before them.
MEANINGS = {
    "sqnr_db": "How much stronger the values are than their error. Every 6 dB halves the error",
    "block_sqnr_db": "SQNR in which every block counts alike, so that no outlier hides the rest",
    "mse": "The mean squared difference between a value and what it decodes to",
    "max_abs_error": "The largest difference between a value and what it decodes to",
    "cosine": "How closely the decoded values point the same way as the original ones; 1 is best",
    "gain": "How large the decoded values are beside the original ones. Below 1, they shrink",
    "underflow_pct": "The share of values that were not zero, and decode to zero",
    "flushed_pct": "The share of blocks that held data, and decode to all zeros",
    "channel_ratio": "The hottest channel's RMS over the others', with all tokens of one size",
    "token_ratio": "The RMS of the loudest token, over that of the median token",
    "lost_tokens_pct": "The share of tokens whose product has more error than half its energy",
    "rms": "The root of the mean square of the values",
    "overflow_pct": "The share of values that are too large for their scale, and are clipped",
    "output_sqnr_db": "How much stronger the layer's output is than the error that quantizing adds",
    "sensitivity": "How much this layer's error disturbs the loss, for each weight that it has",
    "kurtosis": "How heavy the tails are. Gaussian values give 3, and outliers give more",
    "amax": "The largest magnitude of any value",
    "dynamic_range": "The doublings between the smallest nonzero magnitude and the largest",
    "max_blockwise_dynamic_range": "The most doublings that lie between two values of one block",
    "scale_log2_std": "How widely the blocks' scales spread, in doublings",
    "total_bytes": "The bytes of the data, the scales and the padding together",
    "bits_per_element": "The bits that one value takes, with its share of scales and padding",
}
