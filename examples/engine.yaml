# Every op of examples/engine.py, for SmolLM2-135M.
version: 1
rotary:
  head_dim: 64
  base: 100000
  inplace: true
attention:
  head_dim: 64
unembed:
  model_dim: 576
  vocab_size: 49152
  norm: rms
  rows: last
entropy:
  vocab_size: 49152
logprob:
  model_dim: 576
  vocab_size: 49152
  norm: rms
