# Two runs that are slow for a known cause, which the report's first finding for each must name.
# It needs the same data as mobius.yaml.
name: gpu-causes
defaults:
  model: qwen3-1.7b
  data: data/wikitext-2/valid.txt
  tokenizer: hf:openai-community/gpt2
  precision: bf16
  device: cuda
  lr: 1e-4
  clip: 1
  seq_len: 1024
  steps: 7
  profile_steps: 1
studies:
  python:
    set: {tuned: false, micro_batch: 2, accumulation: 4}
  host-optimizer:
    set: {offload_optimizer: cpu, micro_batch: 8}
  # The first study with the setting that its finding suggests. It also times our instruments.
  cured:
    set: {micro_batch: 2, accumulation: 4, overhead_steps: 10}
  ceilings:
    job: probe
