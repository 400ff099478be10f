"""What `--help` says beyond the options: the groups of commands, and examples of each."""

#: The commands, under the question that they answer. Each is a function in the module of its name.
QUESTIONS = {
    "What happens to these tensors, and how many bytes do they take?": ("inspect", "stats", "size"),
    "What is happening in my training run?": (),
    "How much worse is the model?": ("eval",),
    "What are the best bytes for this budget?": ("capture", "plan", "quantize"),
    "Is this checkpoint sound, and did it get worse?": ("init", "check", "lint", "diff"),
    "What can fpq do on this machine?": ("formats", "selftest"),
}
#: This answers the question that has no command of its own.
WATCHING = "Call fpqcli.watch(model, DIR) in Python, and read DIR with stats or check."

#: What each example does, and its arguments. The tests run them.
_EXAMPLES = {
    "inspect": {
        "List the tensors of a model folder.": "model",
        "List the MLP weights, largest first.": "model --tensor '*.mlp.*' --sort total_bytes",
    },
    "stats": {
        "Compare MXFP8 with NVFP4, and write a page to explore.": "model -o report.html",
        "Show the three worst blocks of one tensor.": (
            "model --tensor '*.0.mlp.up_proj*' --format nvfp4 --block worst:3"
        ),
        "Measure an export against its original.": "quantized --reference model",
    },
    "size": {
        "Give a checkpoint's size in each format.": "model",
        "Give one matrix's size, cut into eight shards.": "--shape 4096x14336 --tp 8",
    },
    "init": {
        "Gate a model on how well it would quantize.": "model",
        "Gate an export on how close it is to its original.": "quantized --reference model",
    },
    "check": {
        "Fail any tensor under 20 dB in NVFP4.": "model --format nvfp4 --min sqnr_db=20",
        "Write a baseline.": "model --baseline baseline.json --update-baseline",
        "Fail what got worse, and write JUnit XML.": "model --baseline baseline.json -q -o fpq.xml",
    },
    "lint": {
        "Look for faults in an export.": "quantized",
        "Compare it with its original too, as vLLM would load it.": (
            "quantized --reference model --engine vllm"
        ),
    },
    "diff": {
        "See whether two exports hold the same values.": "quantized other-quantized",
        "See whether an export has the bytes of these formats.": (
            "model quantized --format nvfp4:search,mxfp8"
        ),
    },
    "eval": {
        "Simulate MXFP8 and NVFP4 on a text.": "model --text sample.txt -o eval.html",
        "Fail an export whose predictions are too far from its original's.": (
            "quantized --reference model --text sample.txt --max kl_mean=0.2"
        ),
    },
    "capture": {
        "Record a model's layers as it reads a text.": "model --text sample.txt -o dump",
        "Record fewer and shorter sequences.": (
            "model --text sample.txt --steps 4 --length 128 -o dump --force"
        ),
    },
    "plan": {
        "Spend 5.5 bits on a weight where they help most.": (
            "model --dump dump --bits 5.5 -o plan.toml"
        ),
        "Fit the checkpoint into 40 GB, and draw the trade-off.": (
            "model --dump dump --size 40GB -o plan.html"
        ),
    },
    "quantize": {
        "Write NVFP4 weights.": "model --format nvfp4 -o model-nvfp4",
        "Follow a plan, with input scales from a dump.": (
            "model --config plan.toml --dump dump -o model-mixed"
        ),
    },
    "formats": {"List them.": "", "Give them to a script.": "--json"},
    "selftest": {
        "Check the CPU, and a GPU if there is one.": "",
        "Check the CPU alone, for a bug report.": "--device cpu --json",
    },
}


def examples_of(command: str) -> str:
    """Returns the end of a command's help. Its first line stops Click from rewrapping it."""
    pairs = _EXAMPLES[command].items()
    lines = (f"  # {what}\n  fpq {command} {words}".rstrip() for what, words in pairs)
    return "\n".join(["\b", "Examples:", *lines])
