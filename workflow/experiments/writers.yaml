# Every checkpoint writer on one 80 GB GPU, beside the disk's ceiling. It needs 35 GB of disk.
# docs/figures.md has the results, and says where to get the text.
name: writers
defaults:
  model: {layers: 24, hidden: 2048, heads: 16, vocab: 50304, tied: false}
  data: data/wikitext-2/valid.txt
  tokenizer: hf:openai-community/gpt2
  seq_len: 2048
  micro_batch: 8
  accumulation: 4
  precision: bf16
  compile: false
  device: cuda
  lr: 1e-4
studies:
  writers:
    job: checkpoint
    set: {steps: 3, warmup_steps: 1}
    include:
      - {writer: direct, steps: 22, checkpoint_every: 11, warmup_steps: 2}
      - {writer: torch}
      - {writer: dcp_async}
      - {writer: dcp}
      - {writer: decoupled}
      - {writer: python, checkpoint_zip: false}
      - {writer: fast, checkpoint_zip: false, writer_buffer: 256MiB}
      - {writer: mock}
      - {writer: gds}
  disk:
    job: probe
    set: {probe_bytes: 4GiB}
