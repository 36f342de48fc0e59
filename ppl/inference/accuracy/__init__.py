"""The check that every approximation must pass before its fit counts as converged."""
