# What commit ba7f7ed has beyond ../0.1.0/grid.yaml.
name: grid
defaults: {seq_len: 128, data: text.txt}
studies:
  models:
    set: {ranks_per_node: 2, accumulation: 2}
    grid:
      model: ["hf:llama", "hf:qwen3", "hf:gpt2", "hf:experts", "py:own_model.py:build"]
      engine: &engines [deepspeed, fsdp2, pipeline, tensor, mobius]
      precision: [fp32, bf16]
      tuned: [true, false]
  large:
    set: {precision: bf16, tokenizer: bytes, micro_batch: 1, global_batch: 16, device: cuda}
    grid:
      model: [llama3-8b, qwen3-30b-a3b, gpt3-6.7b]
      engine: *engines
      ranks_per_node: [1, 4]
      recompute: [false, true]
      lora_rank: [0, 8]
  offload:
    set: {model: llama3-8b, precision: bf16, tokenizer: bytes, device: cuda}
    grid:
      engine: [deepspeed, fsdp2]
      offload_param: [none, cpu]
      offload_optimizer: [cpu]
      tuned: [true, false]
    include:
      - {offload_method: reflow}
      - {offload_method: superoffload}
      - {offload_method: superoffload, model: gpt2-xl}
      - {engine: mobius, optimizer_state: compact}
      - {engine: mobius, device_memory_limit: 12GiB, micro_batch: max, global_batch: 8}
  layouts:
    set: {engine: fsdp2, nodes: 2, ranks_per_node: 4, micro_batch: 1, global_batch: 16}
    grid:
      model: [llama2-7b, llama3-8b, bert-base, "hf:gpt2", "hf:experts", "py:own_model.py:build"]
      tensor_parallel: [1, 2]
      pipeline_parallel: [1, 2]
      replicas: [1, 2]
      precision: [bf16]
      tokenizer: [bytes]
  schedules:
    set: {ranks_per_node: 2, accumulation: 4}
    grid:
      model: [gpt2, "hf:qwen3"]
      pipeline_schedule: [1f1b, gpipe, interleaved]
      engine: [fsdp2, pipeline]
      pipeline_parallel: [1, 2]
  deepspeed-layouts:
    set: {ranks_per_node: 4, model: "hf:qwen3", precision: bf16}
    grid: {tensor_parallel: [2], zero_stage: [0, 1, 3]}
    include:
      - {deepspeed.zero_optimization.zero_hpz_partition_size: 2}
      - {deepspeed.zero_optimization.zero_quantized_weights: true}
  workloads:
    set: {ranks_per_node: 2}
    grid: {engine: *engines, model: [gpt2, "hf:qwen3"], dropout: [0.1]}
    exclude: [{engine: tensor}]
    include:
      - {model: "hf:llama", pretrained: false}
      - {model: "hf:llama", lora_rank: 4, lora_alpha: 16, lora_targets: [q_proj, v_proj]}
      - {model: "py:own_model.py:build", lora_rank: 4, engine: fsdp2}
      - {model: gpt2, precision: fp8}
      - {model: "hf:qwen3", attention: eager}
      - {attention: math, weight_decay: 0.1, betas: [0.9, 0.95], eps: 1e-6}
      - {save_model: true, profile_steps: 2, bind_cores: false, device_peak_tflops: 100}
      - {env: {NCCL_ALGO: Ring}}
      - {ds_config: ds_config.json}
      - {dropout: 0.1, engine: fsdp2, tensor_parallel: 2}
  writers:
    job: resume
    set: {ranks_per_node: 2, model: "hf:qwen3"}
    grid:
      writer: &writers [torch, mock, python, fast, gds, decoupled, dcp, dcp_async, nvrx, direct]
      engine: *engines
    include:
      - {writer: fast, patched_save: true, checkpoint_zip: false}
      - {writer: direct, engine: fsdp2, tensor_parallel: 2}
      - {writer: dcp, engine: fsdp2, pipeline_parallel: 2}
      - {writer: direct, lora_rank: 4}
  storage:
    job: storage
    set: {ranks_per_node: 2}
    grid: {writer: *writers, model: [gpt2-xl, llama3-8b]}
    include:
      - {model: llama2-70b, total_ranks: 64, half_weights: true, saves: 2}
      - {model: "hf:balanced"}
  tasks:
    set: {ranks_per_node: 2}
    grid: {engine: *engines, task: [qqp], data: [pairs.tsv], model.arch: [gpt2, bert]}
    include:
      - {task: mlm, tokenizer: vocab.txt}
      - {task: mlm, engine: fsdp2, tensor_parallel: 2}
      - {task: qqp, data: pairs.tsv, model: "hf:qwen3"}
  tables:
    set: {seq_len: 16}
    grid:
      data: [documents.jsonl, table.csv, table.parquet, [text.txt, held-out.txt]]
      tokenizer: [bytes, words, "hf:tokenizer"]
    include:
      - {data: table.csv, data_column: topic}
      - {data: table.csv, data_as_text: true}
      - {eval_data: documents.jsonl}
  chats:
    set: {seq_len: 64}
    grid:
      data: [chats.jsonl, prompts.jsonl, alpaca.jsonl]
      tokenizer: [bytes, "hf:tokenizer"]
      answers_only: [false, true]
    include:
      - {data: table.csv, data_column: [topic, text]}
      - {eval_data: chats.jsonl}
      - {data: chats.jsonl, model: "hf:qwen3", engine: mobius}
  balanced-experts:
    set: {model: "hf:balanced", ranks_per_node: 2}
    grid: {engine: *engines}
  tool-calls-and-weights:
    grid: {data: [tools.jsonl, weights.jsonl]}
  optimizer-of-a-ds-config:
    set: {ds_config: ds_adamw.json}
  split-dropout:
    set: {model: "hf:qwen3", dropout: 0.1, ranks_per_node: 2, engine: fsdp2, tensor_parallel: 2}
