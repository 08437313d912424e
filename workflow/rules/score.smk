rule reduce:
    """Take a bootstrap's σ for each B: what the methods are compared with."""
    input:
        data=data,
        networks=population_networks,
    output:
        spread="results/{study}/work/reduce-{key}/{population}.npz",
    log:
        "results/{study}/logs/reduce-{key}-{population}.log",
    benchmark:
        "results/{study}/benchmarks/reduce-{key}-{population}.tsv"
    params:
        command=command("reduce"),
    priority: 4
    threads: threads_per_job
    resources:
        **requests(minutes=60),
    conda:
        environment
    shell:
        "{params.command} --data {input.data:q} --networks {input.networks:q}"
        " --spread {output.spread:q} > {log:q} 2>&1"


rule score:
    """Score every method on a split."""
    input:
        data=data,
        predictions=all_predictions,
    output:
        scores="results/{study}/work/{split}score-{key}/scores.npz",
    log:
        "results/{study}/logs/{split}score-{key}.log",
    benchmark:
        "results/{study}/benchmarks/{split}score-{key}.tsv"
    params:
        command=command("score"),
    priority: 4
    resources:
        **requests(minutes=30, runs_networks=False),
    conda:
        environment
    shell:
        "{params.command} --data {input.data:q} --predictions {input.predictions:q}"
        " --scores {output.scores:q} > {log:q} 2>&1"


rule summarise:
    """Make the tables, and choose the method to recommend."""
    input:
        data=data,
        tuned=tuned_l2,
        networks=all_networks,
        spreads=all_spreads,
        predictions=all_predictions,
        probes=all_probes,
        scores=all_scores,
    output:
        summary=directory("results/{study}/work/summary-{key}"),
    log:
        "results/{study}/logs/summary-{key}.log",
    benchmark:
        "results/{study}/benchmarks/summary-{key}.tsv"
    params:
        command=command("summarise"),
    priority: 4
    resources:
        **requests(minutes=30, runs_networks=False),
    conda:
        environment
    shell:
        "{params.command} --data {input.data:q} --tuned {input.tuned:q}"
        " --networks {input.networks:q} --spreads {input.spreads:q}"
        " --predictions {input.predictions:q} --probes {input.probes:q} --scores {input.scores:q}"
        " --summary {output.summary:q} > {log:q} 2>&1"
