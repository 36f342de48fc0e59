"""The transitions that move one flat vector, and the interface that they share."""
