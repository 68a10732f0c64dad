"""Other programs' flags and files, for people who move from them."""
