# RL training of Qwen2.5-7B on a GPU: the policy's log-probs and entropy, and its exact KL to a reference model.
version: 1
logprob:
  <<: &head
    model_dim: 3584
    vocab_size: 152064
    dtype: bfloat16
    device: cuda
  outputs: [entropy]
kl:
  <<: *head
  rows: scored
rotary:
  head_dim: 128
  base: 1000000
  dtype: bfloat16
  device: cuda
attention:
  head_dim: 128
  dtype: bfloat16
  device: cuda
