rule fit:
    """Fit a method to its first networks, if it has more to do than predict with them."""
    input:
        data=data,
        tuned=tuned_l2,
        networks=method_networks,
    output:
        record="results/{study}/work/{fit_folder}-{key}/{method}.npz",
    log:
        "results/{study}/logs/{fit_folder}-{key}-{method}.log",
    benchmark:
        "results/{study}/benchmarks/{fit_folder}-{key}-{method}.tsv"
    params:
        command=command("fit"),
    priority: 6  # the first to show that max_rank does not fit in memory
    threads: threads_per_job
    resources:
        **requests(minutes=240, holds_fits=True),
    conda:
        environment
    shell:
        "{params.command} --data {input.data:q} --tuned {input.tuned:q}"
        " --networks {input.networks:q} --record {output.record:q} > {log:q} 2>&1"


rule predict:
    """Predict with each of a pack's repetitions. Any that `fit` did not save is fitted here."""
    input:
        data=data,
        tuned=tuned_l2,
        networks=method_networks,
        fit=first_fit,
        unfamiliar=unfamiliar_images,
    output:
        predictions="results/{study}/work/{split}predict-{key}/{method}-{pack}.npz",
    log:
        "results/{study}/logs/{split}predict-{key}-{method}-{pack}.log",
    benchmark:
        "results/{study}/benchmarks/{split}predict-{key}-{method}-{pack}.tsv"
    params:
        command=command("predict"),
    priority: 5
    threads: threads_per_job
    resources:
        **requests(minutes=240, holds_fits=True),
    conda:
        environment
    shell:
        "{params.command} --data {input.data:q} --tuned {input.tuned:q}"
        " --networks {input.networks:q} --fit {input.fit:q} --unfamiliar {input.unfamiliar:q}"
        " --predictions {output.predictions:q} > {log:q} 2>&1"


rule probe:
    """Time a method, and follow its uncertainty on disturbed and extreme inputs."""
    input:
        data=data,
        tuned=tuned_l2,
        networks=method_networks,
        fit=first_fit,
    output:
        found="results/{study}/work/probe-{key}/{method}.npz",
    log:
        "results/{study}/logs/probe-{key}-{method}.log",
    benchmark:
        "results/{study}/benchmarks/probe-{key}-{method}.tsv"
    params:
        command=command("probe"),
    priority: 4
    threads: threads_per_job
    resources:
        **requests(minutes=240, holds_fits=True),
    conda:
        environment
    shell:
        "{params.command} --data {input.data:q} --tuned {input.tuned:q}"
        " --networks {input.networks:q} --fit {input.fit:q} --found {output.found:q}"
        " > {log:q} 2>&1"


rule export:
    """Write a predictor. Only its receipt is declared, since Snakemake deletes outputs beforehand."""
    input:
        data=data,
        features=photo_features,
        tuned=tuned_l2,
        networks=exported_networks,
        fits=exported_fits,
        summary=if_recommended(summary),
        refitted=if_recommended(refitted_predictors),
    output:
        receipt="results/{study}/predictors/{predictor}/.key-{key}",
    log:
        "results/{study}/logs/export-{key}-{predictor}.log",
    benchmark:
        "results/{study}/benchmarks/export-{key}-{predictor}.tsv"
    params:
        command=command("export"),
    priority: 5  # before the recommended one, which can then share their files
    threads: threads_per_job
    resources:
        **requests(minutes=60, holds_fits=True),
    conda:
        environment
    shell:
        "{params.command} --data {input.data:q} --features {input.features:q}"
        " --tuned {input.tuned:q} --networks {input.networks:q} --fits {input.fits:q}"
        " --summary {input.summary:q} --refitted {input.refitted:q}"
        " --receipt {output.receipt:q} > {log:q} 2>&1"


rule predictor:
    """Let another rule, or the command line, ask for one predictor by its manifest."""
    input:
        receipt=lambda w: path("export", w),
    output:
        manifest=update("results/{study}/predictors/{predictor}/sigmahat.json"),
    log:
        "results/{study}/logs/predictor-{predictor}.log",
    localrule: True
    conda:
        environment
    shell:
        "touch -c {output.manifest:q} 2> {log:q}"
