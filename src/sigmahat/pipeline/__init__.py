"""The study as a workflow: its settings, its stages and their tracking."""
