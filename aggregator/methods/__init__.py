"""A method is a list of stages. `method.py` chooses them, and each other file holds some."""
