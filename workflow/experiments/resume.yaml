# Does a resumed run go on as if it had not stopped? Every placement and writer, on any machine
# with a C++ compiler and libaio.
name: resume
defaults:
  model: {layers: 2, hidden: 512, heads: 8}  # large enough for DeepSpeed to swap
  steps: 8
  schedule: cosine
  global_batch: 8
studies:
  placements:
    job: resume
    grid:
      writer: [torch, direct]
      offload_param: [none, cpu, nvme]
      offload_optimizer: [none, cpu, nvme]
      ranks_per_node: [1, 2]
  writers:
    job: resume
    grid:
      writer: [torch, python, fast, gds, decoupled, dcp, dcp_async, direct]
  other-ranks:
    job: resume
    set: {ranks_per_node: 2, resume_ranks_per_node: 1}
    grid:
      writer: [torch, dcp, direct]
