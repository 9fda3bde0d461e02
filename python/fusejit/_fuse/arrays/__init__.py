"""Traces functions of CuPy's, JAX's and other arrays with the same table, and without torch."""
