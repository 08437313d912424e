# Every write is atomic and every result is keyed by its settings, so an interrupted job can rerun.
rerun-incomplete: true
