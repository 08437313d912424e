"""The Delta method: per-example derivatives, curvature, eigenpairs and error bars."""
