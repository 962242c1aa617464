import pytest

from ragged_ops.scoring import Scorer

PAIRS = [
    ("Question: What do bees make?\nAnswer:", " Honey and wax"),
    ("Question: What do bees make?\nAnswer:", " Honey and milk"),
    ("Question: What do bees make?\nAnswer:", " Honey"),
    ("The largest planet is ", "Jupiter"),  # the space joins the next word
    ("Un café,", " s'il vous plaît. ☕"),
]


def test_sums_equal_the_loglikelihoods_of_lm_evaluation_harness():
    harness = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    scorer = Scorer.from_pretrained("distilbert/distilgpt2")
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(PAIRS)]
    expected = harness.HFLM(scorer.model, tokenizer=scorer.tokenizer).loglikelihood(requests, disable_tqdm=True)
    outputs = scorer.score({"prompt": prompt, "completion": completion} for prompt, completion in PAIRS)
    sums = [output["scores"]["logprob"] for output in outputs]
    assert sums == pytest.approx([total for total, _ in expected], abs=1e-3)
