# Qwen3-1.7B on one 80 GB GPU, from random weights, at a batch that is usual in fine-tuning.
# docs/figures.md has the results, and says where to get the text.
name: shape-q
defaults:
  model: qwen3-1.7b
  data: data/wikitext-2/valid.txt
  tokenizer: hf:openai-community/gpt2
  precision: bf16
  device: cuda
  lr: 1e-4
  clip: 1
  seq_len: 1024
  micro_batch: 2
  accumulation: 4
  steps: 13
  warmup_steps: 3
studies:
  shape-q:
    grid:
      engine: [deepspeed, fsdp2]
      tuned: [false, true]
