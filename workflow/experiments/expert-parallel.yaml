# Qwen3-30B-A3B on 8 and 64 GPUs, with expert parallelism and without, from one GPU of 80 GB.
# See docs/expert-parallelism.md.
#   shardbench run workflow/experiments/expert-parallel.yaml
name: expert-parallel
cluster: {network_gbit: 3200} # of the GPU that it runs on
defaults:
  engine: fsdp2
  model: qwen3-30b-a3b
  device: cuda
  precision: bf16
  seq_len: 4096
  ranks_per_node: 8
  micro_batch: 2
  accumulation: 2
  clip: 1.0
  lr: 1e-4
  steps: 5
  warmup_steps: 2
studies:
  on-8: # the state takes 57 GiB of each GPU
    job: rehearsal
    set: {nodes: 1, recompute: true}
    grid: {expert_parallel: [8, 1]}
  on-64: # each node is a group
    job: rehearsal
    set: {nodes: 8, recompute: auto}
    grid: {expert_parallel: [8, 1]}
