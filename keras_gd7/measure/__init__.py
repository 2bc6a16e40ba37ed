"""Model and data in, numbers out."""
