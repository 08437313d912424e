rule adopt:
    """After an upgrade, take over the saved networks instead of training them again."""
    input:
        data=data_of_saved_networks,
    log:
        "results/adopt.log",
    localrule: True
    run:
        adopt_saved_networks()


rule tidy:
    """Delete what these studies computed under other settings, code or data."""
    log:
        "results/tidy.log",
    localrule: True
    run:
        run.tidy()
