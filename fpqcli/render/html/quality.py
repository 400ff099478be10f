"""The parts of the page that only `fpq eval` has."""

from collections import Counter, defaultdict

from fpqcli.render.html.columns import column, compact
from fpqcli.render.quality import (
    drift_text,
    pasted,
    quantized_text,
    sequences_text,
    served_text,
    shares_text,
    sparing_text,
)
from fpqcli.render.text import byte_size, counted, number, printable
from fpqcli.render.verdicts import row_noun
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import SERVED, Row, grouped

#: The figures of a variant: the heading of each, its meaning, and its decimals if they are fixed.
_FIGURES: dict[str, tuple[str, str, int | None]] = {
    "kl_mean": ("KL", "How far the next-token predictions are from the original's, in nats", None),
    "kl_stderr": ("error bar", "The standard error of KL, with each sequence as one sample", None),
    "kl_median": ("median KL", "Half of the positions are further than this", None),
    "kl_p99": ("99th percentile", "One position in a hundred is further than this", None),
    "kl_max": ("largest KL", "The KL of the worst position", None),
    "top1_agreement_pct": ("same top token %", "How often both pick the same next token", 1),
    "perplexity": ("perplexity", "How surprised the variant is by the text", 2),
    "perplexity_ratio": ("over the original's", "Its perplexity over the original's", 3),
    "model_bytes": ("size", "All of its weight files", None),
    "bits_per_element": ("bits/weight", "The mean over the linear layers, with their scales", 2),
}
_ON_CARDS = ("kl_mean", "kl_stderr", "top1_agreement_pct", "perplexity", "model_bytes")
_INPUTS = {"clips": "input_overflow_pct", "flushes": "input_underflow_pct"}
_WORST_LAYERS = 5


def _figure(key: str, row: Row) -> Row:
    (heading, meaning, decimals), value = _FIGURES[key], row[key]
    is_fixed = decimals is not None and value is not None and value < 1e4
    text = f"{value:.{decimals}f}" if is_fixed else number(value)
    text = byte_size(value) if key == "model_bytes" and value else text
    return {"heading": heading, "meaning": meaning, "text": text}


def variant_cards(report: CommandReport) -> list[Row]:
    """Returns a summary card for each variant."""
    return [
        {
            "title": printable(row["variant"]),
            "count": _what_is_quantized(row),
            "figures": [_figure(key, row) for key in _ON_CARDS],
            "caveat": "It gives NaN or Inf, so it has no figures."
            if row["kl_mean"] is None
            else None,
        }
        for row in report.rows
    ]


def _what_is_quantized(row: Row) -> str:
    return quantized_text(row) + f", by {printable(row['method'] or '')}" * bool(row["method"])


def run_facts(report: CommandReport) -> list[str]:
    """Returns what was run, for the line under the page's heading."""
    rows = counted(len(report.rows), row_noun(report))
    if "text" not in report.extra:
        return [rows, f"batches: {report.rows[0]['batches']:,}"]
    return [rows, sequences_text(report), f"{report.extra['dtype']} arithmetic"]


def layer_rows(report: CommandReport) -> list[Row]:
    """Returns a row for each linear layer of each variant, in the form of a tensor's row."""
    rows: dict[tuple[str, str], Row] = defaultdict(dict)
    totals = Counter[str]()
    for share in (shares := report.extra.get("shares", ())):
        totals[share["variant"]] += share["kl"]
    for share in (share for share in shares if totals[share["variant"]] > 0):
        row, pct = (
            rows[share["variant"], share["name"]],
            100 * share["kl"] / totals[share["variant"]],
        )
        row |= {"kl_pct": row.get("kl_pct", 0) + pct, f"{share['part']}_kl_pct": pct}
    for layer in (row for row in report.extra["layers"] if row["kind"] == "linear"):
        rows[layer["variant"], layer["name"]] |= {key: layer[key] for key in _INPUTS.values()}
    order = {row["variant"]: n for n, row in enumerate(report.rows)}
    return [
        {"name": name, "format": variant, "orientation": "rowwise"} | rows[variant, name]
        for variant, name in sorted(rows, key=lambda key: order[key[0]])
    ]


def quality_of(report: CommandReport) -> Row | None:
    """Returns each variant's quality, its drift by block, and its worst layers and tokens."""
    if report.rows_key != "models":
        return None
    kinds = ("layers", "worst_tokens", "positions", "shares", "rules")
    by_kind = [grouped(report.extra.get(key, ()), lambda row: row["variant"]) for key in kinds]
    floor = report.extra["noise_floor_kl"]
    return {
        "floor": compact(floor),
        "floorText": number(floor, 2),
        "perplexity": f"{report.rows[0]['reference_perplexity']:,.2f}",
        "served": served_text(report),
        "variants": [
            _variant(row, report, *(own.get(row["variant"], []) for own in by_kind))
            for row in report.rows
        ],
    }


def _variant(row: Row, report: CommandReport, *details: list[Row]) -> Row:
    (layers, tokens, positions, shares, rules), name = details, printable(row["variant"])
    blocks, linears = ([r for r in layers if r["kind"] == kind] for kind in ("block", "linear"))
    # A server is drawn beside the checkpoint that it serves, which has the first row.
    bits = (report.rows[0] if row["variant"] == SERVED else row)["bits_per_element"]
    server = report.extra["server"] if row["variant"] == SERVED else {}
    return {
        "name": name,
        "quantized": _what_is_quantized(row),
        "weightOnly": row["weight_only"],
        "bits": compact(bits),
        "kl": compact(row["kl_mean"]),
        "stderr": compact(row["kl_stderr"]),
        "stored": {key: compact(server[f"stored_kl_{key}"]) for key in ("mean", "stderr")}
        if server
        else None,
        "figures": [_figure(key, row) for key in _FIGURES],
        "drift": {
            "blocks": [block["block"] for block in blocks],
            "values": [compact(block["sqnr_db"]) for block in blocks],
            "text": list(map(column("sqnr_db").text, blocks)),
            "words": drift_text(name, blocks),
        },
        "positions": [
            [p["first"], p["last"], compact(p["kl_mean"]), number(p["kl_mean"])] for p in positions
        ],
        "shares": shares_text(name, shares),
        "rules": {"title": sparing_text(name, rules), "text": pasted(rules)} if rules else None,
        **{verb: _worst_layers(linears, key) for verb, key in _INPUTS.items()},
        "tokens": list(map(_token, tokens)),
    }


def _worst_layers(layers: list[Row], key: str) -> list[list[str]]:
    ranked = sorted((layer for layer in layers if layer[key]), key=lambda layer: -layer[key])
    return [[printable(layer["name"]), number(layer[key])] for layer in ranked[:_WORST_LAYERS]]


def _token(row: Row) -> Row:
    texts = {key: printable(row[key]) for key in ("context", "reference_token", "variant_token")}
    place = f"sequence {row['sequence']:,}, token {row['position']:,}"
    return texts | {"kl": number(row["kl"]), "place": place}
