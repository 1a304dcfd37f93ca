# Mobius with gradient clipping, on one GPU held to a limit, with 128 GiB of host memory: against
# its rivals, and on models far larger than the limit. It needs the same data as mobius.yaml.
name: fine-tuning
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
      - {offload_method: plain}
      - {offload_method: reflow}
      - {offload_method: superoffload}
      - {engine: fsdp2}
  large:
    set:
      engine: mobius
      device_memory_limit: 24GiB
      steps: 6
      seq_len: 2048
      global_batch: 32
      micro_batch: 4
    include:
      - {model: qwen3-8b}
      - {model: qwen3-14b, optimizer_state: compact, global_batch: 16}
      - {model: qwen3-32b, lora_rank: 16, global_batch: 8}
