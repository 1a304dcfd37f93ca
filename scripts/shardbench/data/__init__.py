"""Text to tokens to samples. Never imports torch."""
