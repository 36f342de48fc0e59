"""Reading the user's data, and binding them to a model's parameters."""
