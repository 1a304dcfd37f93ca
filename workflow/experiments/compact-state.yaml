# What compact state costs in quality: the same fine-tuning of a pretrained model with full state
# and with compact state. Compare `eval_perplexity`. It needs the same data as mobius.yaml.
name: compact-state
defaults:
  engine: mobius
  model: hf:distilbert/distilgpt2
  data: data/wikitext-2/valid.txt
  eval_data: data/wikitext-2/test.txt
  precision: bf16
  lr: 5e-5
  clip: 1
  seq_len: 256
  micro_batch: 4
  steps: 300
studies:
  state:
    grid:
      optimizer_state: [full, compact]
