"""The effect of one column, from releases that are made for it."""
