# What commit ba7f7ed has beyond ../0.1.0/stored.yaml. Adam would hide a gradient that is wrong by a factor.
name: stored
defaults: {data: text.txt, seq_len: 16, steps: 3, micro_batch: 2, global_batch: 8, device: cpu}
studies:
  training:
    set: {ranks_per_node: 2, optimizer: sgd, lr: 0.5, clip: 0.5, eval_data: held-out.txt}
    include:
      - {model: "hf:experts"}
      - {model: "hf:llama", engine: fsdp2, lora_rank: 2, optimizer: adamw, lr: 0.01}
      - {model: "hf:qwen3", engine: fsdp2, ranks_per_node: 4, tensor_parallel: 2, pipeline_parallel: 2}
      - {model: "hf:gpt2", engine: pipeline}
      - {model: "py:own_model.py:build", engine: mobius, optimizer: adamw, lr: 0.01}
      - {model: {layers: 4, hidden: 32, heads: 2}, engine: fsdp2, pipeline_parallel: 2, pipeline_schedule: interleaved}
      - {model: {layers: 2, hidden: 32, heads: 2}, engine: tensor, task: mlm}
      - {model: {layers: 2, hidden: 32, heads: 2}, engine: pipeline, task: qqp, data: pairs.tsv, eval_data: pairs.tsv}
  storage: {job: storage, set: {model: {layers: 2, hidden: 32, heads: 2}, saves: 1}}
