"""Reading and running traced programs (jaxprs), in JAX or on the host."""
