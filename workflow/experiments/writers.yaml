# Every checkpoint writer on one 80 GB GPU, beside the ceilings of the disk and of tmpfs, which
# stands for fast storage. It needs 35 GB of disk, and 52 GB in /dev/shm.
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
  # A write must end before the next save, or its whole cost is unknown.
  asynchronous:
    job: checkpoint
    set: {steps: 24, checkpoint_every: 12}
    grid:
      writer: [direct, dcp_async, nvrx]
  tmpfs:
    job: checkpoint
    set: {steps: 18, checkpoint_every: 6, checkpoint_dir: /dev/shm}
    grid:
      writer: [direct, dcp_async, nvrx]
  # These hold up training for most of the write, so one save tells what they cost.
  writers:
    job: checkpoint
    set: {steps: 5}
    include:
      - {writer: torch}
      - {writer: dcp}
      - {writer: decoupled}
      - {writer: python, checkpoint_zip: false}
      # As in deepnvme/model_checkpoint/deepspeed_save_model.py of DeepSpeedExamples.
      - &fast
        writer: fast
        checkpoint_zip: false
        patched_save: true
        deepspeed.aio: {block_size: 8388608, queue_depth: 8, intra_op_parallelism: 2}
      - {writer: mock}
      - {<<: *fast, writer: gds}
  disk:
    job: probe
    set: {probe_bytes: 17GB}
    include:
      - {}
      - {checkpoint_dir: /dev/shm}
