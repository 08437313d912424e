# These results have fixed names, so a stamp beside them holds their key.

for plan in comparisons:

    rule:
        name: named(plan, "compare")
        input:
            plan.all_trained,
            plan.all_member_predictions("drwi"),
            [plan.bootstrap(kind) for kind in plan.study.bootstrap.kinds],
            [plan.delta_predictions(pack) for pack in plan.packs["delta"]],
            plan.results("time_delta", "assess", "withhold", "fit_hybrid"),
        output: plan.tables, plan.stamp("compare")
        log: plan.log("compare")
        params: plan.saved_in, "compare"
        resources: **requests(plan.study, "compare")
        shell: JOB


for plan in plans:

    rule:
        name: named(plan, "draw_figures")
        input:
            plan.tables,
            plan.stamp("summarise" if plan.trials else "compare"),
            plan.results("assess"),
            [plan.bootstrap(kind) for kind in plan.packs.keys() & {"drwi"}],
        output: plan.figures, plan.stamp("draw_figures")
        log: plan.log("draw_figures")
        params: plan.saved_in, "draw_figures"
        resources: **requests(plan.study, "draw_figures")
        shell: JOB

    rule:
        name: named(plan, "write_report")
        input:
            plan.tables,
            plan.figures,
            plan.stamp("draw_figures"),
            plan.results("assess", "withhold"),
            plan.all_trained,
        output: plan.report, plan.stamp("write_report")
        log: plan.log("write_report")
        params: plan.saved_in, "write_report"
        resources: **requests(plan.study, "write_report")
        shell: JOB

    rule:
        name: named(plan, "track")
        input:
            plan.report,
            [plan.stamp(stage) for stage in ("write_report", "export") if stage in plan.keys],
            plan.all_trained,
            manifests(plan),
        output: touch(store.receipt(plan))
        log: plan.log("track")
        params: plan.saved_in, "track"
        localrule: True  # it may write to a SQLite file
        shell: JOB
