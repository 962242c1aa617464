# Decoding with Qwen2.5-0.5B on a CPU: logits for each sequence's last row, and the sampled tokens' log-probs.
version: 1
unembed:
  model_dim: 896
  vocab_size: 151936
  norm: rms
  eps: 1.0e-6
  rows: last
  dtype: bfloat16
logprob:
  vocab_size: 151936
  outputs: [entropy]
rotary:
  head_dim: 64
  base: 1000000
  inplace: true
  dtype: bfloat16
attention:
  head_dim: 64
  dtype: bfloat16
