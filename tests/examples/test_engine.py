import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.engine import MODEL, OPS, PROMPTS, Engine
from ragged_ops.scoring import Scorer


def test_tokens_equal_generates_and_scores_equal_the_scorers():
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
    )
    prompts, stop_ids = tokenizer(PROMPTS).input_ids, tokenizer.encode(".")
    engine, batches = Engine(model, OPS), []
    engine.ops["unembed"].register_forward_pre_hook(lambda _, arguments: batches.append(arguments[2].host_lengths))
    rollouts = engine.generate(prompts, 10, stop_ids)
    assert batches[2] == (1, 1, len(prompts[2]))  # two sequences decode beside a prefill
    assert min(len(each.completion) for each in rollouts) < 10  # and one stops early

    records = [{"prompt_ids": each.prompt, "completion_ids": each.completion} for each in rollouts]
    for rollout, record in zip(rollouts, Scorer(model).score(records), strict=True):
        ids = torch.tensor([rollout.prompt])
        expected = model.generate(ids, max_new_tokens=10, do_sample=False, eos_token_id=stop_ids, pad_token_id=0)
        assert rollout.prompt + rollout.completion == expected[0].tolist()
        assert rollout.logprobs == pytest.approx(record["scores"]["token_logprobs"], abs=1e-3)
        assert rollout.entropies == pytest.approx(record["scores"]["token_entropies"], abs=1e-3)
