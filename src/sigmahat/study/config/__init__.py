"""A study's settings and their checks. The values enter keys; this code does not."""
