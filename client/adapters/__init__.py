"""A pool behind the interfaces of other libraries. `envwire.compat` makes them."""
