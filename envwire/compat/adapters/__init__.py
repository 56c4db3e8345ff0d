"""The classes that the makers in `envwire.compat` return, one module per library. Not public."""
