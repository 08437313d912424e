"""Built-in networks, and the loader that they share with users' own."""
