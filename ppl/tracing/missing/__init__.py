"""Missing and censored observations."""
