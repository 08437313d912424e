"""Curvature as a diagonal in a Kronecker basis, for networks that eigenpairs can't hold."""
