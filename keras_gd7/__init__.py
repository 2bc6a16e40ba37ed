"""Shows why a Keras network does or does not converge."""
