"""Comparisons between methods, their quality, and calibration."""
