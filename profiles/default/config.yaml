# Snakemake applies this to every invocation, and it overrides --profile. Keep executors out of it.

# A finished run is never measured again because a rule, a path or an environment changed.
rerun-triggers: [mtime]
# A run's record is written atomically, so one that exists is complete, even if Snakemake was
# killed before it saw the job end.
ignore-incomplete: true
# A job that dies does not stop the others.
keep-going: true
# Jobs do not compete for anything that a solver could weigh.
scheduler: greedy
