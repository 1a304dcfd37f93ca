# Records of unequal length, padded as a collator does and packed, with and without our tuning.
# Qwen3-1.7B on one 80 GB GPU, from random weights. Padded, the built-in text's records are its
# paragraphs. Set `data` to your own chats or documents, and `tokenizer` to your model's.
name: batching
defaults:
  model: qwen3-1.7b
  precision: bf16
  device: cuda
  lr: 1e-4
  clip: 1
  seq_len: 1024
  accumulation: 2
  steps: 24
  warmup_steps: 4
studies:
  batching:
    grid:
      batching: [padded, packed]
      engine: [deepspeed, fsdp2]
      tuned: [false, true]
    set: {micro_batch: 8}
  recompute:
    grid:
      recompute: [false, selective, auto, true]
    set: {batching: padded, micro_batch: 8}
