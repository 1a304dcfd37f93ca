# The default experiment: the whole path on two CPU cores, with no download. Its speeds mean nothing.
name: smoke
defaults:
  model: {arch: gpt2, layers: 2, hidden: 128, heads: 4}
  seq_len: 64
  micro_batch: 4
  steps: 20
  device: cpu
  ranks_per_node: 2
studies:
  placement:
    grid:
      offload_optimizer: [none, cpu]
  saving:
    job: checkpoint
    set: {checkpoint_every: 10}
  ceilings:
    job: probe
    set: {probe_bytes: 16MiB}
