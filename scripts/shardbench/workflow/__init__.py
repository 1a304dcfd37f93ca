"""What the Snakefile asks, its local rules and what the terminal shows."""
