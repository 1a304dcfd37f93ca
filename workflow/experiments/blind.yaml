# The blind test of `shardbench plan`, on one H200: families and shapes that no constant was fitted
# to. benchmarks/blind.py stores and scores the predictions. It needs the same data as mobius.yaml.
name: blind
defaults:
  data: data/wikitext-2/valid.txt
  tokenizer: hf:openai-community/gpt2
  precision: bf16
  device: cuda
  lr: 1e-4
  clip: 1
  steps: 10
studies:
  qwen2:
    set: {model: "hf:workflow/models/qwen2.5-3b", seq_len: 2048}
    include:
      - {micro_batch: 3, accumulation: 2}
      - {tuned: false, micro_batch: 2, accumulation: 2}
      - {engine: mobius, device_memory_limit: 16GiB, micro_batch: 2, global_batch: 16}
  olmo2:
    set: {model: "hf:workflow/models/olmo2-1b", micro_batch: 4}
    include:
      - {engine: fsdp2, seq_len: 2048, accumulation: 2}
      - {offload_param: cpu, offload_optimizer: cpu, recompute: true, seq_len: 4096}
      - {offload_optimizer: cpu, seq_len: 2048}
  phi3:
    # Its vocabulary is too small for GPT-2's tokens.
    set: {model: "hf:workflow/models/phi3-mini", tokenizer: words, seq_len: 1024, micro_batch: 8}
    include:
      - {engine: fsdp2, recompute: true}
      - {micro_batch: 2, accumulation: 4}
      - {engine: fsdp2, tuned: false, micro_batch: 4, accumulation: 2}
      - {engine: mobius, device_memory_limit: 12GiB, global_batch: 16}
  ceilings:
    job: probe
