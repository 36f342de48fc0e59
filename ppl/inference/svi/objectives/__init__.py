"""The objectives that SVI maximises, as traceable estimates from draws of the guide."""
