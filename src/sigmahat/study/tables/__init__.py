"""The tidy tables of a comparison and of a benchmark, from what the stages stored."""
