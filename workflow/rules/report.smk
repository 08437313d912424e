# These results have fixed names, so a mark beside them holds their key.


rule mark:
    """Mark which key a stage's results are to have. A new mark makes them outdated."""
    input:
        summary=summary,
    output:
        mark="results/{study}/work/current/{stage,summarise|draw|report}/{key}",
    log:
        "results/{study}/logs/mark-{key}-{stage}.log",
    priority: 4
    localrule: True
    conda:
        environment
    shell:
        """find "$(dirname {output.mark:q})" -type f -delete 2> {log:q} && touch {output.mark:q}"""


rule table:
    """Copy one table to where users look for it."""
    input:
        summary=summary,
        mark=current("summarise"),
    output:
        table=report(
            "results/{study}/tables/{table}.csv",
            caption="../report/table.rst",
            category="{study}",
            subcategory="Tables",
            labels={"table": "{table}"},
        ),
    log:
        "results/{study}/logs/table-{table}.log",
    localrule: True
    conda:
        environment
    shell:
        "cp {input.summary:q}/{wildcards.table}.csv {log:q}.csv 2> {log:q} && mv {log:q}.csv {output.table:q}"


rule draw:
    """Draw one figure."""
    input:
        summary=summary,
        mark=current("draw"),
    output:
        figure=report(
            "results/{study}/figures/{figure}.png",
            caption="../report/figure.rst",
            category="{study}",
            subcategory="Figures",
            labels={"figure": "{figure}"},
        ),
    log:
        "results/{study}/logs/draw-{figure}.log",
    benchmark:
        "results/{study}/benchmarks/draw-{figure}.tsv"
    params:
        command=command("draw"),
    resources:
        **requests(minutes=30, runs_networks=False),
    conda:
        environment
    shell:
        "{params.command} --summary {input.summary:q} --figure {output.figure:q} > {log:q} 2>&1"


rule report:
    """Write the report, and the few lines that the terminal ends with."""
    input:
        summary=summary,
        tables=tables,
        figures=figures,
        predictors=predictors,
        mark=current("report"),
    output:
        finding="results/{study}/finding.txt",
        report=report(
            "results/{study}/report.html",
            caption="../report/page.rst",
            category="{study}",
            subcategory="Report",
            labels={"page": "report"},
        ),
    log:
        "results/{study}/logs/report.log",
    benchmark:
        "results/{study}/benchmarks/report.tsv"
    params:
        command=command("report"),
    resources:
        **requests(minutes=30, runs_networks=False),
    conda:
        environment
    shell:
        "{params.command} --summary {input.summary:q} --tables {input.tables:q}"
        " --figures {input.figures:q} --finding {output.finding:q} --report {output.report:q}"
        " > {log:q} 2>&1"


rule track:
    """Bring MLflow into line with the results. The receipt is lost with the local store."""
    input:
        networks=all_networks,
        summary=summary,
        tables=tables,
        figures=figures,
        report=report_of,
        predictors=predictors,
        marks=lambda w: [current(stage)(w) for stage in ("draw", "report")],
    output:
        receipt="mlflow-store/artifacts/receipts/{study}/{key}",
    log:
        "results/{study}/logs/track-{key}.log",
    benchmark:
        "results/{study}/benchmarks/track-{key}.tsv"
    params:
        command=command("track"),
    localrule: True  # it may write to a SQLite file
    conda:
        environment
    shell:
        "{params.command} --networks {input.networks:q} --summary {input.summary:q}"
        " --tables {input.tables:q} --figures {input.figures:q} --report {input.report:q}"
        " --receipt {output.receipt:q} > {log:q} 2>&1"
