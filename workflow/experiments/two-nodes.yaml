# A first check of a cluster: ZeRO-3, a checkpoint and the links, across two nodes.
#   snakemake --profile slurm --configfile workflow/experiments/two-nodes.yaml
name: two-nodes
defaults:
  nodes: 2
  steps: 20
studies:
  training:
    set: {zero_stage: 3}
  saving:
    job: checkpoint
  ceilings:
    job: probe
    set: {probe_bytes: 16MiB}
