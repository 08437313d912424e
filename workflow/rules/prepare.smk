rule embed:
    """Turn photos into a pretrained backbone's features. A copy of the backbone is kept beside them."""
    output:
        features="results/{study}/work/{split}embed-{key}/features.npz",
    log:
        "results/{study}/logs/{split}embed-{key}.log",
    benchmark:
        "results/{study}/benchmarks/{split}embed-{key}.tsv"
    params:
        command=command("embed"),
    priority: 9
    threads: lambda w: run.local_cores or threads_per_job(w)  # every other job waits for this one
    resources:
        **requests(minutes=240),
    conda:
        environment
    shell:
        "{params.command} --features {output.features:q} > {log:q} 2>&1"


rule prepare:
    """Read and divide the data, and for the split `withheld/` take some classes out of training."""
    input:
        features=photo_features,
    output:
        data="results/{study}/work/{split}prepare-{key}/data.npz",
    log:
        "results/{study}/logs/{split}prepare-{key}.log",
    benchmark:
        "results/{study}/benchmarks/{split}prepare-{key}.tsv"
    params:
        command=command("prepare"),
    priority: 9
    localrule: True  # a cluster's nodes often cannot download
    conda:
        environment
    shell:
        "{params.command} --features {input.features:q} --data {output.data:q} > {log:q} 2>&1"


rule fetch_unfamiliar:
    """Fetch images of another data set, which every method should doubt."""
    input:
        data=data,
    output:
        images="results/{study}/work/unfamiliar-{key}/images.npz",
    log:
        "results/{study}/logs/unfamiliar-{key}.log",
    benchmark:
        "results/{study}/benchmarks/unfamiliar-{key}.tsv"
    params:
        command=command("fetch_unfamiliar"),
    priority: 9
    localrule: True
    conda:
        environment
    shell:
        "{params.command} --data {input.data:q} --images {output.images:q} > {log:q} 2>&1"
