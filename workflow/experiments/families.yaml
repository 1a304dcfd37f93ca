# Models with windows, sinks, linear attention and experts on one 80 GB GPU, from random weights:
# our tuning beside Liger and plain transformers. A vocabulary of 8,192 isolates the blocks.
# It needs liger-kernel and the extra `recurrent`, whose kernels transformers uses too. The study
# `release` needs an earlier one: mkdir -p data/release; git archive COMMIT | tar -xC data/release
# Liger has no kernels for the two OLMo families.
name: families
defaults:
  script: benchmarks/families.py
  device: cuda
  device_peak_tflops: 989
  steps: 10
  warmup_steps: 4
  hang_seconds: 300
studies:
  ours:  # each from empty caches, so that startup_seconds is a cold start
    job: script
    set: {arguments.--library: [shardbench, --cold]}
    include:
      - label: gpt-oss, shardbench
        arguments: &gpt-oss [gpt-oss-20b, --layers, 2, --vocab, 8192]
      - label: Qwen3.5, shardbench
        arguments: &qwen35 [qwen3.5-2b, --layers, 8, --vocab, 8192, --seq-len, 2048, --batch, 4, --accumulation, 2]
      - label: Gemma 3, shardbench
        arguments: &gemma [gemma3-1b, --batch, 2, --accumulation, 2]
      - label: Qwen3 experts, shardbench
        arguments: &experts [qwen3-30b-a3b, --layers, 4, --vocab, 8192, --batch, 2]
      - label: OLMo hybrid, shardbench
        arguments: &hybrid [olmo-hybrid-7b, --layers, 4, --vocab, 8192, --seq-len, 2048, --batch, 2]
      - label: OLMoE, shardbench
        arguments: &olmoe [olmoe-1b-7b, --layers, 4, --vocab, 8192, --batch, 2]
  rivals:
    job: script
    include:
      - label: gpt-oss, transformers
        arguments: *gpt-oss
        arguments.--library: [transformers, --attention, flex_attention]
      - label: gpt-oss, Liger
        arguments: *gpt-oss
        arguments.--library: [liger, --attention, flex_attention]
      - {label: "Qwen3.5, transformers", arguments: *qwen35, arguments.--library: transformers}
      - {label: "Qwen3.5, Liger", arguments: *qwen35, arguments.--library: liger}
      - {label: "Gemma 3, transformers", arguments: *gemma, arguments.--library: transformers}
      - {label: "Gemma 3, Liger", arguments: *gemma, arguments.--library: liger}
      - {label: "Qwen3 experts, transformers", arguments: *experts, arguments.--library: transformers}
      - {label: "Qwen3 experts, Liger", arguments: *experts, arguments.--library: liger}
      - {label: "OLMo hybrid, transformers", arguments: *hybrid, arguments.--library: transformers}
      - {label: "OLMoE, transformers", arguments: *olmoe, arguments.--library: transformers}
  release:
    job: script
    set: {arguments.--release: data/release/scripts}
    include:
      - {label: "gpt-oss, earlier release", arguments: *gpt-oss}
      - {label: "Qwen3.5, earlier release", arguments: *qwen35}
      - {label: "Gemma 3, earlier release", arguments: *gemma}
      - {label: "Qwen3 experts, earlier release", arguments: *experts}
      - {label: "OLMo hybrid, earlier release", arguments: *hybrid}
      - {label: "OLMoE, earlier release", arguments: *olmoe}
figures:
  utilisation: {y: mfu, study: [ours, rivals, release], title: MFU}
  startup: {y: startup_seconds, study: [ours], title: until the first step has ended}
