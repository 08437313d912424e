"""A study's settings: their keys, defaults and checks. Their values enter keys; this code does not."""
