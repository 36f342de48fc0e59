"""What a file or a pickle keeps of a fit, and how its model is recognised again."""
