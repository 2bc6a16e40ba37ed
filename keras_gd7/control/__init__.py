"""What changes a learning rate: trial runs, the warm-up, and rolling back."""
