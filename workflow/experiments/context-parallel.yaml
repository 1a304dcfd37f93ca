# Llama 3 8B on samples of 131,072 tokens, on 8 and 32 GPUs, from one GPU of 80 GB.
# See docs/layouts.md and docs/rehearsals.md.
#   shardbench run workflow/experiments/context-parallel.yaml
name: context-parallel
cluster: {network_gbit: 3200} # of the GPU that it runs on
defaults:
  model: llama3-8b
  engine: fsdp2
  device: cuda
  precision: bf16
  seq_len: 131072
  ranks_per_node: 8
  context_parallel: 8
  micro_batch: 1
  accumulation: 1
  recompute: true
  clip: 1.0
  lr: 1e-4
  steps: 3
  warmup_steps: 1
studies:
  one-node: # one sample in a step
    job: rehearsal
    grid: {engine: [fsdp2, deepspeed], tuned: [true, false]}
    include: [{recompute: auto}]
  four-nodes: # a sample on each node, or one on all of them
    job: rehearsal
    set: {nodes: 4}
    grid: {context_parallel: [8, 32]}
