rule tune:
    """Choose λ by cross-validation, for `training.l2: auto`."""
    input:
        data=data,
    output:
        tuned="results/{study}/work/{split}tune-{key}/result.npz",
    log:
        "results/{study}/logs/{split}tune-{key}.log",
    benchmark:
        "results/{study}/benchmarks/{split}tune-{key}.tsv"
    params:
        command=command("tune"),
    priority: 8
    threads: threads_per_job
    resources:
        **requests(minutes=240),
    conda:
        environment
    shell:
        "{params.command} --data {input.data:q} --tuned {output.tuned:q} > {log:q} 2>&1"


rule train:
    """Train a pack of networks. They are saved beside their statistics."""
    input:
        data=data,
        tuned=tuned_l2,
    output:
        statistics="results/{study}/work/{split}train-{key}/{population}/{pack}/statistics.npz",
    log:
        "results/{study}/logs/{split}train-{key}-{population}-{pack}.log",
    benchmark:
        "results/{study}/benchmarks/{split}train-{key}-{population}-{pack}.tsv"
    params:
        command=command("train"),
    priority: fits_wait_for_it
    threads: threads_per_job
    resources:
        **requests(minutes=240),
    conda:
        environment
    shell:
        "{params.command} --data {input.data:q} --tuned {input.tuned:q}"
        " --statistics {output.statistics:q} > {log:q} 2>&1"
