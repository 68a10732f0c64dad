"""Source formats: a class for each way of keeping data. `base` has the protocol, and `registry` the list."""
