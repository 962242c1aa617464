# Scoring saved generations with SmolLM2-135M: the head is fused in, so the logits never exist whole.
version: 1
logprob:
  model_dim: 576
  vocab_size: 49152
  outputs: [entropy]
attention:
  head_dim: 64
