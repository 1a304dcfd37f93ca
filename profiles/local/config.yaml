# snakemake --profile profiles/local: runs on this machine, one run at a time, with all its cores.
cores: all
