for plan in comparisons:
    ensemble = [plan.trained("ensemble", pack) for pack in plan.packs.get("ensemble", ())]
    inputs = {
        "fit_hybrid": ensemble,
        "second_set": [],
        "withhold": [],
        "assess": [plan.fitted, plan.results("second_set")],
    }
    for stage in (stage for stage in inputs if stage in plan.keys):

        rule:
            name: named(plan, stage)
            input: ancient(plan.ready), inputs[stage]
            output: plan.result(stage)
            log: plan.log(stage)
            threads: plan.study.compute.threads
            priority: 2 if stage == "second_set" else int(stage != "withhold")
            localrule: stage == "second_set"  # a cluster's nodes often cannot download
            params: plan.saved_in, stage
            resources: **requests(plan.study, stage)
            shell: JOB
