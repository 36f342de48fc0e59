"""Drawing from a fit: its latents, and predictions for the fitted rows or for new ones."""
