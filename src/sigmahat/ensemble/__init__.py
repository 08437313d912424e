"""Bootstrap replicates and deep ensembles, trained in packs by one loop."""
