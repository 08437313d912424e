# These results have fixed names, so a stamp beside them holds their key.


rule compare:
    input:
        [plan.trained(population, pack) for population, pack in plan.all_packs],
        [plan.member_predictions("drwi", pack) for pack in plan.packs["drwi"]],
        [plan.bootstrap(population) for population in ("drwi", "srwi")],
        [plan.delta_predictions(pack) for pack in plan.packs["delta"]],
        plan.delta_timing,
    output:
        plan.tables,
        plan.stamp("compare"),
    log:
        plan.log("compare"),
    shell:
        "{STAGE} compare 2>&1 | tee {log:q}"


rule draw_figures:
    input:
        plan.tables,
        plan.stamp("compare"),
        plan.bootstrap("drwi"),
        plan.delta_predictions(plan.packs["delta"][0]),
    output:
        plan.figures,
        plan.stamp("draw_figures"),
    log:
        plan.log("draw_figures"),
    shell:
        "{STAGE} draw_figures 2>&1 | tee {log:q}"


rule write_report:
    input:
        plan.tables,
        plan.figures,
        plan.stamp("draw_figures"),
    output:
        plan.report,
        plan.stamp("write_report"),
    log:
        plan.log("write_report"),
    shell:
        "{STAGE} write_report 2>&1 | tee {log:q}"


rule track:
    input:
        plan.report,
        plan.stamp("write_report"),
        [plan.trained(population, pack) for population, pack in plan.all_packs],
    output:
        touch(store.receipt(plan)),
    log:
        plan.log("track"),
    shell:
        "{STAGE} track 2>&1 | tee {log:q}"
