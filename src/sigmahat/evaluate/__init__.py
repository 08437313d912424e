"""Comparisons between methods."""
