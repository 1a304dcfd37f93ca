# Llama 3 8B on 8 and 64 GPUs and 70B on 64, from one GPU of 80 GB. See docs/rehearsals.md.
#   shardbench run workflow/experiments/rehearsals.yaml
name: rehearsals
cluster: {network_gbit: 3200} # of the GPU that it runs on
defaults:
  engine: fsdp2
  device: cuda
  precision: bf16
  seq_len: 8192
  ranks_per_node: 8
  micro_batch: 1
  accumulation: 1
  clip: 1.0
  lr: 1e-4
  steps: 5
  warmup_steps: 2
studies:
  8b-on-8:
    job: rehearsal
    set: {model: llama3-8b, nodes: 1}
    include:
      - &tuned {tuned: true, profile_steps: 1}
      - {tuned: false}
      - {tuned: false, recompute: selective} # without it, stock does not fit in 80 GB
  8b-on-64:
    job: rehearsal
    set: {model: llama3-8b, nodes: 8}
    include: [*tuned, {tuned: false}]
  70b-on-64: # tensor parallelism within each node, and sharding across them
    job: rehearsal
    set: {model: llama3-70b, nodes: 8, tensor_parallel: 8, recompute: true, micro_batch: 2}
    include: [*tuned, {tuned: false}]
