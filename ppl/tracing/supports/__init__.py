"""The limits that observations and factors put on the values of latents."""
