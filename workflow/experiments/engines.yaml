# Every engine on one 80 GB GPU, with the same model and data.
# docs/figures.md says where to get the text.
name: engines
defaults:
  model: {layers: 24, hidden: 2048, heads: 16, vocab: 50304, tied: false}
  data: data/wikitext-2/valid.txt
  tokenizer: hf:openai-community/gpt2
  seq_len: 2048
  micro_batch: 8
  precision: bf16
  device: cuda
  lr: 1e-4
studies:
  resident:
    set: {accumulation: 4, steps: 9, eval_data: data/wikitext-2/test.txt}
    grid:
      engine: [deepspeed, fsdp2, pipeline, tensor]
    include: [{engine: fsdp2, tuned: false, compile: true}]
  # ZenFlow cannot accumulate, so here a step is one micro-batch.
  offloaded:
    set: {offload_param: cpu, offload_optimizer: cpu, steps: 8}
    include:
      - {offload_method: plain}
      - {offload_method: reflow}
      - {offload_method: zenflow, offload_param: none, steps: 12, warmup_steps: 4}
      - {engine: fsdp2}
