"""One module for each kind of figure. `build.FIGURES` lists them."""
