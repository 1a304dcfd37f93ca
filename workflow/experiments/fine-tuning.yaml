# Mobius with gradient clipping, on models far larger than the GPU's limit, with 128 GiB of host
# memory. docs/figures.md has the results, and says where to get the text.
name: fine-tuning
defaults:
  data: data/wikitext-2/valid.txt
  tokenizer: hf:openai-community/gpt2
  precision: bf16
  device: cuda
  lr: 1e-4
  clip: 1
studies:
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
