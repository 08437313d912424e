# snakemake --workflow-profile slurm [--configfile ...]; see docs/clusters.md.
executor: slurm
jobs: 100
# A job that ran out of time or memory is given more, and goes on from its checkpoint.
retries: 2
keep-going: true
# How long a shared file system may take to show a node's files.
latency-wait: 60

# Each rule requests memory, time and, with `compute.device: cuda`, a GPU. To change that:
# set-resources:
#   train: {mem_mb: 16000, runtime: 600}
# default-resources: {slurm_account: my-project, slurm_partition: gpu}

# As in the default profile, which this one replaces.
scheduler: greedy
rerun-incomplete: true
rerun-triggers: [mtime, input]
nolock: true
max-inventory-time: 0
logger: sigmahat
