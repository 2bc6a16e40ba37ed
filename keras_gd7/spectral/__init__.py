"""Eigenvalues, trace and density of any symmetric operator. Nothing here knows about models."""
