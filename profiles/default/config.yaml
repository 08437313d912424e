cores: all
# Jobs are alike, so solving an integer program to choose among them only costs time.
scheduler: greedy
# Every write is atomic and every result is keyed by its settings, so an interrupted job can rerun.
rerun-incomplete: true
# Paths hold the keys of settings and code, so Snakemake need not watch those too.
rerun-triggers: [mtime, input]
# Snakemake's lock would outlive a killed run, so the workflow takes its own.
nolock: true
# The inventory would take the link to a deleted MLflow store for a file that exists.
max-inventory-time: 0
# Progress and the finding on the terminal. The full log is in .snakemake/log.
logger: sigmahat
# `adopt` and `tidy` would each start a second Snakemake.
force-use-threads: true
