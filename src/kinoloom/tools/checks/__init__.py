"""What `kinoloom check` measures of a recipe on the user's own weights and machine, and how it reports that."""
