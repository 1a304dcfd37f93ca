# Fine-tuning as people run it, on one 80 GB GPU: TRL alone, with Liger, with Unsloth and with our
# Trainer. docs/figures.md says how to get the rivals, the models and the samples.
# A label is a case and an arm. Runs go in this order, and `--study` selects some.
name: rivals
defaults:
  script: examples/fine_tune.py
  device: cuda
  steps: 24
  warmup_steps: 8
  hang_seconds: 300
studies:
  headline:
    job: script
    include:
      - &cold
        label: SFT, shardbench
        arguments: &sft [data/rivals/qwen3-1.7b, data/rivals/sft.json]
        arguments.--library: [shardbench, --cold]
      - &liger
        label: SFT, Liger
        arguments: *sft
        arguments.--library: &flat-liger [liger, --keep, --flat, --no-cudnn]
      - {label: "SFT, Unsloth", arguments: *sft, arguments.--library: &unsloth [unsloth, --keep, --no-cudnn]}
      - label: LoRA, shardbench
        arguments: &lora [data/rivals/qwen3-1.7b, data/rivals/sft.json, --lora]
        arguments.--library: shardbench
      - {label: "LoRA, Liger", arguments: *lora, arguments.--library: *flat-liger}
      - {label: "LoRA, Unsloth", arguments: *lora, arguments.--library: *unsloth}
      - label: DPO, shardbench
        arguments: &dpo [data/rivals/qwen3-1.7b, data/rivals/dpo.json, --batch, 4]
        arguments.--library: shardbench
      - {label: "DPO, Liger", arguments: *dpo, arguments.--library: &padded-liger [liger, --keep, --no-cudnn]}
      - {label: "DPO, Unsloth", arguments: *dpo, arguments.--library: *unsloth}
      - {label: "DPO, TRL at its best", arguments: *dpo, arguments.--library: [trl, --keep, --no-cudnn]}
  cache:
    job: script
    include:
      - *cold
      - {label: "SFT, shardbench from a warm cache", arguments: *sft, arguments.--library: shardbench}
  held:  # to what Liger reserved on an H100. Compare their peak_device_reserved_bytes
    job: script
    include:
      - *liger
      - {label: "SFT, shardbench in 33.5 GiB", arguments: *sft, arguments.--library: [shardbench, --memory-gib, 33.5]}
  sharding:  # all three train fp32 master weights
    job: script
    set: {arguments: *sft}
    include:
      - {label: "SFT, shardbench in fp32", arguments.--library: [shardbench, --fp32]}
      - {label: "SFT, shardbench under ZeRO-3", arguments.--library: [shardbench, --sharding, zero3]}
      - {label: "SFT, shardbench under FSDP2", arguments.--library: [shardbench, --sharding, fsdp2]}
  families:
    job: script
    include:
      - label: Llama, shardbench
        arguments: &llama [data/rivals/llama3.2-1b, data/rivals/llama.json, --batch, 1, --accumulation, 4]
        arguments.--library: shardbench
      - {label: "Llama, Liger", arguments: *llama, arguments.--library: *padded-liger}
      - {label: "Llama, Unsloth", arguments: *llama, arguments.--library: *unsloth}
      - label: Gemma, shardbench
        arguments: &gemma [data/rivals/gemma3-1b, data/rivals/gemma.json, --batch, 16]
        arguments.--library: shardbench
      - {label: "Gemma, Liger", arguments: *gemma, arguments.--library: *flat-liger}
      - {label: "Gemma, Liger padded", arguments: *gemma, arguments.--library: *padded-liger}
      - {label: "Gemma, Unsloth", arguments: *gemma, arguments.--library: *unsloth}
  cudnn:  # the rivals with torch's default attention, which builds a plan for each new shape
    job: script
    include:
      - {label: "SFT, Unsloth with cuDNN", arguments: *sft, arguments.--library: &unsloth-cudnn [unsloth, --keep]}
      - {label: "LoRA, Unsloth with cuDNN", arguments: *lora, arguments.--library: *unsloth-cudnn}
      - {label: "DPO, Unsloth with cuDNN", arguments: *dpo, arguments.--library: *unsloth-cudnn}
      - {label: "Llama, Unsloth with cuDNN", arguments: *llama, arguments.--library: *unsloth-cudnn}
      - {label: "Gemma, Unsloth with cuDNN", arguments: *gemma, arguments.--library: *unsloth-cudnn}
      - {label: "SFT, Liger with cuDNN", arguments: *sft, arguments.--library: &cudnn [liger, --keep, --flat]}
      - {label: "LoRA, Liger with cuDNN", arguments: *lora, arguments.--library: *cudnn}
      - {label: "DPO, Liger with cuDNN", arguments: *dpo, arguments.--library: [liger, --keep]}
      - {label: "Gemma, Liger with cuDNN", arguments: *gemma, arguments.--library: *cudnn}
  trl:  # on its defaults, as shardbench is
    job: script
    include:
      - {label: "SFT, TRL", arguments: *sft}
      - {label: "LoRA, TRL", arguments: *lora}
      - {label: "DPO, TRL", arguments: *dpo}
      - {label: "Llama, TRL", arguments: *llama}
      - {label: "Gemma, TRL", arguments: *gemma}
figures:
  comparison: {y: tokens_per_second, study: [headline, families, trl], title: real tokens a second}
  overall: {y: sustained_tokens_per_second, study: [headline, families, trl], title: over all timed steps}
  reserved: {y: peak_device_reserved_bytes, study: [headline, families, trl], title: reserved memory}
  startup: {y: startup_seconds, study: [headline, cache], title: until the first step has ended}
