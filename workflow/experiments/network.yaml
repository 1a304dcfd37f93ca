# ZeRO-3, ZeRO-1 and the pipeline across two nodes, beside the measured bandwidth.
# Run it with --jobs 1. For each further network, add a label to the list and run it again there:
# only the new label's runs are measured.
name: network
defaults:
  model: {layers: 4, hidden: 256, heads: 4, tied: false}
  nodes: 2
  accumulation: 4
  steps: 5
  warmup_steps: 1
  probe_bytes: 4MiB
studies:
  training:
    grid:
      label: &networks [first]
      engine: [deepspeed, pipeline]
      zero_stage: [3, 1]
  links:
    job: probe
    grid:
      label: *networks
