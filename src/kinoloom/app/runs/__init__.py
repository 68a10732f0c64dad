"""A recipe's run as a whole: where it starts, whether it may resume, training it, and using it afterwards."""
