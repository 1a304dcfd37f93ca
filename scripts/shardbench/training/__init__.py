"""What the public libraries are made of. It knows no setting, spec, run or Snakemake."""
