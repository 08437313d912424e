"""A study: its settings, its methods, the stages that the workflow runs, and their tracking."""
