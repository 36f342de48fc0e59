"""What the engines share: the driver, the target density, starting points and maximisation."""
