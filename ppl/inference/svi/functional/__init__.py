"""`svi.build`: the steps of SVI as pure functions, for a loop that the user writes."""
