"""Ways to train a model. `protocol` says what an engine does, and `registry` lists them."""
