# Tuned against stock ZeRO-3 with large micro-batches on one 80 GB GPU, and the machine's ceilings.
# docs/figures.md has the results, and says where to get the text.
name: zero3-tuning
defaults:
  data: data/wikitext-2/valid.txt
  tokenizer: hf:openai-community/gpt2
  precision: bf16
  device: cuda
  lr: 1e-4
  accumulation: 4
  steps: 13
  warmup_steps: 3
studies:
  shape-a:
    set:
      model: {layers: 24, hidden: 2048, heads: 16, vocab: 50304, tied: false}
      seq_len: 2048
      micro_batch: 8
    include: [{tuned: false}, {tuned: true, overhead_steps: 2}]
  ceilings:
    job: probe
    set: {probe_bytes: 4GiB}
