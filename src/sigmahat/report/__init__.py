"""Tables, figures and the page. Reads stored results only."""
