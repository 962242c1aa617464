"""Scoring records with a whole model, beside Transformers and lm-evaluation-harness."""

import random
from functools import cache, partial

import torch

from tools.bench.workload import OURS, add

MODEL = "HuggingFaceTB/SmolLM2-135M"
BATCH = 8


def small_model(device):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=512, **sizes)).to(device).eval()


def draw(vocab_size, groups, size, prompts, completions):
    """`groups` random prompts with `size` completions each, of lengths uniform within the given bounds."""
    source = random.Random(0)

    def ids(bounds):
        return source.choices(range(vocab_size), k=source.randint(*bounds))

    for _ in range(groups):
        prompt = ids(prompts)
        yield from ({"prompt_ids": prompt, "completion_ids": ids(completions)} for _ in range(size))


def ours(scorer, records):
    scores = [record["scores"] for record in scorer.score(records)]
    return {
        "logprobs": torch.tensor([value for each in scores for value in each["token_logprobs"]]),
        "entropy": torch.tensor([value for each in scores for value in each["token_entropies"]]),
        "sums": torch.tensor([each["logprob"] for each in scores]),
    }


@torch.inference_mode()
def padded(model, records):
    """Length-sorted batches. Padding on the right needs no mask, and only scored rows meet the softmax."""
    sequences = [torch.tensor(record["prompt_ids"] + record["completion_ids"]) for record in records]
    order = sorted(range(len(records)), key=lambda index: len(sequences[index]))
    logprobs, entropy = [None] * len(records), [None] * len(records)
    for members in (order[start : start + BATCH] for start in range(0, len(order), BATCH)):
        ids = torch.nn.utils.rnn.pad_sequence([sequences[index] for index in members], True).to(model.device)
        for index, row, logits in zip(members, ids, model(ids, use_cache=False).logits, strict=True):
            start, end = len(records[index]["prompt_ids"]), len(sequences[index])
            every = logits[start - 1 : end - 1].log_softmax(-1)
            logprobs[index] = every.gather(1, row[start:end, None])[:, 0]
            entropy[index] = -(every.exp() * every).sum(-1)
    return {"logprobs": torch.cat(logprobs).cpu(), "entropy": torch.cat(entropy).cpu()}


@cache
def _harness(model):
    from lm_eval.models.huggingface import HFLM

    return HFLM(model, tokenizer=MODEL, batch_size=BATCH)


def harness(model, records):
    """What `loglikelihood` runs once it has tokenised."""
    requests = [(None, record["prompt_ids"], record["completion_ids"]) for record in records]
    results = _harness(model)._loglikelihood_tokens(requests, disable_tqdm=True)
    return {"sums": torch.tensor([total for total, _ in results])}


def speed(setting, groups, **shape):
    from transformers import AutoModelForCausalLM

    from ragged_ops.scoring import Scorer

    if setting.quick:
        model = small_model(setting.device)
    else:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(setting.device)
    records = list(draw(model.config.vocab_size, groups, **shape))
    random.Random(0).shuffle(records)
    return {
        OURS: partial(ours, Scorer(model), records),
        "Transformers": partial(padded, model, records),
        "lm-evaluation-harness": partial(harness, model, records),
    }


def memory(setting, count):
    from ragged_ops.scoring import Scorer

    scorer = Scorer(small_model(setting.device))

    def stream():
        records = draw(512, setting.size(count // 8, 1), 8, (32, 96), (16, 64))
        return {"total": torch.tensor(sum(record["scores"]["logprob"] for record in scorer.score(records)))}

    return {OURS: stream}


add(
    "score-groups",
    "Scoring, SmolLM2-135M, 2 prompts of 192-320 tokens x 8 completions of 16-160",
    partial(speed, groups=2, size=8, prompts=(192, 320), completions=(16, 160)),
)
add(
    "score-unshared",
    "Scoring, SmolLM2-135M, 16 prompts of 32-96 tokens x 1 completion of 16-320",
    partial(speed, groups=16, size=1, prompts=(32, 96), completions=(16, 320)),
)
for count in (2_000, 20_000):
    title = f"Extra memory of scoring {count:,} records, one-layer model"
    add(f"score-memory-{count // 1000}k", title, partial(memory, count=count), metric="memory")
