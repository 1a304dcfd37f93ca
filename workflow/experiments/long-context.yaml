# Llama 3 1B on one 80 GB GPU with long samples, from random weights. The longest sample needs
# 40 GiB of host memory.
name: long-context
defaults:
  model: llama3-1b
  engine: deepspeed
  precision: bf16
  device: cuda
  lr: 1e-4
  clip: 1
  micro_batch: 1
studies:
  speed:
    set: {seq_len: 32768, steps: 8, warmup_steps: 3}
    grid:
      recompute: [auto, true, offload]
  memory:
    set:
      model.positions: 262144
      seq_len: 262144
      device_memory_limit: 48GiB
      steps: 2
      warmup_steps: 1
    grid:
      recompute: [auto, offload]
