"""Chats and other records, in the files that people have them in."""

import csv
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.cli import error, fpq, report
from support.models import language_model, save_language_model

TEMPLATE = (
    "w1{% for m in messages %} {{ 'w2' if m.role == 'user' else 'w3' }} {{ m.content }}{% endfor %}"
)
TEXTS = [" ".join(f"w{(7 * n + k * k) % 59 + 4}" for k in range(9 + 4 * n)) for n in range(6)]
CHATS = [[{"role": "user", "content": t}, {"role": "assistant", "content": "w9"}] for t in TEXTS]


@pytest.fixture(autouse=True)
def model():
    save_language_model(model := language_model(dtype=torch.float32), "m")
    Path("m/chat_template.jinja").write_text(TEMPLATE)
    return model


def lines(records, end="\n"):
    return "".join(json.dumps(record) + end for record in records)


def figures(*flags):
    (row,) = report("eval", "m", "--format", "mxfp8", "--text", *flags)["models"]
    return row["tokens"], pytest.approx(row["reference_perplexity"], rel=1e-4)


def expected(model, texts):
    rows = [torch.tensor([[int(word[1:]) for word in text.split()]]) for text in texts]
    losses = [float(model(ids, labels=ids).loss.detach()) * (ids.numel() - 1) for ids in rows]
    count = sum(ids.numel() for ids in rows)
    return count, float(torch.tensor(sum(losses) / (count - len(rows))).exp())


def test_chats_go_through_the_template_and_padding_never_counts(model):
    import pyarrow
    import pyarrow.parquet

    records = [{"id": n, "messages": chat} for n, chat in enumerate(CHATS)]
    who = {"user": "human", "assistant": "gpt"}
    shared = [
        {"conversations": [{"from": who[m["role"]], "value": m["content"]} for m in c]}
        for c in CHATS
    ]
    Path("a.jsonl").write_text(lines(records))
    Path("windows.JSONL").write_bytes(lines(records, "\r\n\r\n").encode("utf-16"))
    Path("b.json").write_text(json.dumps(records, indent=1), "utf-8-sig")
    Path("sharegpt.json").write_text(json.dumps(shared))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "c.parquet")
    wanted = expected(model, [f"w1 w2 {text} w3 w9" for text in TEXTS])
    parts = [[m | {"content": [{"type": "text", "text": m["content"]}]} for m in c] for c in CHATS]
    Path("parts.ndjson").write_text(lines({"messages": chat} for chat in parts))
    for name in (
        "parts.ndjson",
        "a.jsonl",
        "windows.JSONL",
        "b.json",
        "sharegpt.json",
        "c.parquet",
    ):
        assert figures(name) == wanted, name


def test_a_field_of_text_is_taken_as_it_is_and_only_as_far_as_needed(model):
    with Path("a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(
            [["body", "n"], *([text.replace(" ", "\n", 1), 1] for text in TEXTS)]
        )
    assert figures("a.csv", "--column", "body") == expected(model, TEXTS)
    Path("typed.tsv").write_text("n\t Text \n" + "".join(f"1\t{t}\n  \n\t\n" for t in TEXTS))
    assert figures("typed.tsv") == expected(model, TEXTS)
    assert "Decompress it" in error("eval", "m", "--text", "a.jsonl.gz")
    Path("a.jsonl").write_text(lines({"text": text} for text in TEXTS) + "{broken")
    assert figures("a.jsonl", "--steps", 2) == expected(model, TEXTS[:2])
    assert "record 7" in error("eval", "m", "--text", "a.jsonl")


def test_quantize_and_capture_take_records_too():
    Path("a.jsonl").write_text(lines({"messages": chat} for chat in CHATS))
    fpq("quantize", "m", "--format", "nvfp4", "--calibrate", "a.jsonl", "-o", "q")
    made = json.loads(Path("q/config.json").read_text())["fpq_export"]["calibration"]
    assert (made["sequences"], made["tokens"]) == (6, sum(len(t.split()) + 4 for t in TEXTS))
    for flags in ((), ("--no-gradients", "--force")):
        fpq("capture", "m", "--text", "a.jsonl", "-o", "dump", *flags)
        first = load_file("dump/rank_0/step_000000.safetensors")
        assert len(first["model.layers.0.mlp.up_proj.input"]) == 13


def test_what_is_no_usable_record_is_an_error_that_names_the_cause():
    Path("fields.jsonl").write_text(lines([{"question": "w1", "answer": "w2"}]))
    Path("chat.jsonl").write_text(lines([{"messages": CHATS[0]}]))
    Path("nul.txt").write_bytes(TEXTS[0].encode("utf-16-le"))
    Path("bad.parquet").write_text("PAR1")
    Path("m/chat_template.jinja").unlink()
    causes = {"fields.jsonl": "question, answer", "chat.jsonl": "no chat template"}
    for name, cause in (causes | {"nul.txt": "NUL", "bad.parquet": "Parquet"}).items():
        assert cause in error("eval", "m", "--text", name).replace("'", "")
