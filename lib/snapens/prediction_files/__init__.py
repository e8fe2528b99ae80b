"""Anyone's predictions and labels: reading them, aligning them, and writing a blend."""
