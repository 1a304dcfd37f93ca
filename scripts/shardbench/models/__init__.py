"""Every model is an embedding, a list of blocks and a head that returns the loss."""
