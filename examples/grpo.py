"""GRPO on a tiny random Llama, which learns to continue a count for three tokens and then stop."""

import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import ragged_ops as ro
from ragged_ops import functional as F

VOCAB, WIDTH, STOP = 8, 32, 0
PROMPTS, GROUP, NEW_TOKENS, TOP_K = torch.arange(1, 5), 16, 5, 6


@torch.no_grad()
def sample(model):
    """Each prompt's group of completions, and for each new token the ids that the top-k sampler chose it from."""
    tokens, candidates = PROMPTS.repeat_interleave(GROUP)[:, None], []
    for _ in range(NEW_TOKENS):
        logits, ids = model(tokens, use_cache=False).logits[:, -1].topk(TOP_K)
        tokens = torch.cat([tokens, ids.gather(1, torch.multinomial(logits.softmax(-1), 1))], dim=1)
        candidates.append(ids)
    return tokens, torch.stack(candidates, dim=1)


def reward(tokens, stops):
    """The share of the right answer that is there: 2 is followed by 3, 4, 5 and the stop token."""
    answer = torch.cat([tokens[:, :1] + torch.arange(1, 4), torch.full_like(tokens[:, :1], STOP)], dim=1)
    return (stops.truncate(tokens, fill=-1)[:, 1:5] == answer).float().mean(1)


def score(model, tokens, targets, candidates):
    """Log-probs under the distribution that the sampler drew from, with no logits."""
    hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
    support = (candidates.flatten(), torch.arange(0, candidates.numel() + 1, TOP_K))
    flat = F.linear_logprobs(hidden.flatten(0, 1), model.lm_head.weight, targets.flatten(), support=support)
    return flat.logprobs.view_as(targets)


def train(steps=60):
    """Yields each step's mean reward."""
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    policy = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, initializer_range=0.1, **sizes))
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    groups = ro.RaggedBatch.from_lengths([GROUP] * len(PROMPTS))
    for _ in range(steps):
        tokens, candidates = sample(policy)
        stops = ro.rl.find_stops(tokens, STOP, context_length=1)
        rewards = reward(tokens, stops)
        advantages = ro.rl.normalize_groups(rewards, groups)

        targets = stops.truncate(tokens[:, 1:], fill=-100)  # what follows a stop token costs no work
        logprobs, ref_logprobs = (score(model, tokens, targets, candidates) for model in (policy, reference))
        losses = -advantages[:, None] * logprobs + 0.01 * ro.rl.kl_penalty(logprobs, ref_logprobs)
        optimizer.zero_grad()
        ro.rl.masked_mean(losses, targets != -100).backward()
        optimizer.step()
        yield rewards.mean().item()


if __name__ == "__main__":
    for step, mean_reward in enumerate(train(), start=1):
        print(f"step {step:2}  reward {mean_reward:.2f}")
