"""The error bar is held to its coverage, on samples from a long text whose mean is known."""

import numpy as np
import pytest
import torch

from fpq_kernels import fake_quantize
from fpqcli.workflows.evaluate.figures import error_bar
from support.models import language_model
from support.quality import log_probabilities


def coverage(kl, count):
    """How often 1.96 bars reach the whole text's mean, and the median bar in true deviations."""
    random = np.random.default_rng(0)
    samples = [kl[random.choice(len(kl), count, replace=False)] for _ in range(500)]
    gaps, bars = np.array([(abs(own.mean() - kl.mean()), error_bar(own)) for own in samples]).T
    return (gaps <= 1.96 * bars).mean(), np.median(bars) / (kl.mean(1).std() / count**0.5)


def kl_of_nvfp4(model, ids):
    batches = np.array_split(ids, -(-ids.size // 1024))
    original = {name: p.detach().clone() for name, p in model.float().state_dict().items()}
    rounded = {n: fake_quantize(p, "nvfp4") if "_proj" in n else p for n, p in original.items()}
    found = []
    for batch in batches:
        model.load_state_dict(original)
        exact = log_probabilities(model, batch)
        model.load_state_dict(rounded)
        found.append((exact.exp() * (exact - log_probabilities(model, batch))).sum(-1))
    return torch.cat(found).numpy()


def assert_honest(kl):
    for count in (2, 3, 4, 16):
        covered, width = coverage(kl, count)
        assert covered > 0.88, count
        assert width < (2.6 if count < 16 else 1.3), count


def test_on_a_small_model():
    assert_honest(
        kl_of_nvfp4(language_model(), np.random.default_rng(0).integers(0, 64, (200, 48)))
    )


def test_two_sequences_that_agree_by_chance_do_not_make_it_narrow():
    one = np.random.default_rng(0).exponential(0.2, 256)
    assert error_bar(np.array([one, one[::-1]])) > one.std() / 512**0.5


@pytest.mark.exhaustive
def test_on_smollm2_and_pythons_manual():
    from pydoc_data.topics import topics

    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} could not be fetched ({type(error).__name__})")
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    pieces = [tokenize(text[:1000]).input_ids[:96] for text in topics.values()]
    assert_honest(kl_of_nvfp4(model, np.array([ids for ids in pieces if len(ids) == 96])))
