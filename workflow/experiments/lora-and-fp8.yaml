# On one GPU of 80 GB that has fp8: LoRA of Llama 3 8B under ZeRO-3, stock and tuned, and fp8
# beside bf16 on eight of that model's blocks. It needs the same data as hugging-face.yaml.
name: lora-and-fp8
defaults:
  model: llama3-8b
  data: data/wikitext-2/valid.txt
  tokenizer: hf:openai-community/gpt2
  precision: bf16
  device: cuda
  clip: 1.0
  lr: 1e-4
  warmup_steps: 3
studies:
  lora:
    set: {lora_rank: 16, seq_len: 1024, micro_batch: 1, accumulation: 4, steps: 10}
    grid:
      tuned: [false, true]
  fp8:
    set: {model.layers: 8, model.vocab: 50304, seq_len: 4096, micro_batch: 4, steps: 40}
    grid:
      precision: [bf16, fp8]
  # At a constant learning rate both losses spike, at different steps. This schedule warms up.
  fp8-losses:
    set:
      model.layers: 8
      model.vocab: 50304
      seq_len: 4096
      micro_batch: 4
      data: data/wikitext-2/*.txt
      steps: 100
      schedule: one_cycle
      lr: 3e-5
    grid:
      precision: [bf16, fp8]
