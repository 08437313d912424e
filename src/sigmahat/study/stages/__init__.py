"""A file for each rule of the workflow. Its `run` takes the rule's inputs and outputs by name."""
