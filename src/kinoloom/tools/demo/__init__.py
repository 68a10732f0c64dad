"""A world of moving shapes, simple enough to learn in minutes and to judge from pixels."""
