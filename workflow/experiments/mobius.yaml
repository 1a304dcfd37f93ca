# Mobius against its rivals, on one GPU held to a limit, with 128 GiB of host memory.
# docs/figures.md says where to get the text.
name: mobius
defaults:
  data: data/wikitext-2/valid.txt
  tokenizer: hf:openai-community/gpt2
  precision: bf16
  device: cuda
  lr: 1e-4
  steps: 10
  seq_len: 512
  global_batch: 16
studies:
  # A rival gathers the model once for each micro-batch. The whole batch fits only if recomputed,
  # and 4 is the most that fits otherwise.
  shape-b:
    set:
      model: {layers: 32, hidden: 2560, heads: 32, vocab: 50304, tied: false}
      device_memory_limit: 12GiB
      offload_param: cpu
      offload_optimizer: cpu
      micro_batch: 16
      recompute: true
    include:
      - {engine: mobius, recompute: false}
      - {offload_method: plain}
      - {offload_method: plain, tuned: false}
      - {offload_method: reflow}
      - {offload_method: reflow, micro_batch: 4, recompute: false}
  shape-a:
    set:
      model: {layers: 24, hidden: 2048, heads: 16, vocab: 50304, tied: false}
      seq_len: 2048
      micro_batch: 8
      global_batch: 32
    include:
      - {engine: mobius, device_memory_limit: 16GiB}
      - {tuned: false}
  gptj-6b:
    set:
      model: gptj-6b
      device_memory_limit: 24GiB
      schedule: one_cycle
      lr: 5e-5
      steps: 16
      micro_batch: 16
      recompute: true
    include:
      - {engine: mobius, recompute: false}
      - {offload_param: cpu, offload_optimizer: cpu}
      - {offload_param: cpu, offload_method: reflow}
      - {offload_param: none}
