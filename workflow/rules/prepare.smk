rule prepare:
    """Read and divide the data, and for the split `withheld/` take some classes out of training."""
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
        "{params.command} --data {output.data:q} > {log:q} 2>&1"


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
