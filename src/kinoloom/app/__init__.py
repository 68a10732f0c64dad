"""The program: recipes, runs, commands and the command line."""
