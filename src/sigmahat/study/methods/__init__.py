"""A file for each method. A study finds them here by itself."""
