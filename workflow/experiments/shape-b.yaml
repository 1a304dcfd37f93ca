# Mobius against its rivals with gradient clipping, on one GPU held to 12 GiB, with 128 GiB of host
# memory. docs/figures.md has the results, and says where to get the text.
name: shape-b
defaults:
  data: data/wikitext-2/valid.txt
  tokenizer: hf:openai-community/gpt2
  precision: bf16
  device: cuda
  lr: 1e-4
  clip: 1
studies:
  shape-b:
    set:
      model: {layers: 32, hidden: 2560, heads: 32, vocab: 50304, tied: false}
      device_memory_limit: 12GiB
      steps: 10
      seq_len: 512
      global_batch: 16
      micro_batch: 16
      # A rival gathers the model once for each micro-batch, and the whole batch fits only so.
      recompute: true
      offload_param: cpu
      offload_optimizer: cpu
    include:
      - {engine: mobius, recompute: false}
      - {engine: mobius, recompute: false, optimizer_state: compact}
      - {offload_method: plain, tuned: false}
      - {offload_method: reflow}
