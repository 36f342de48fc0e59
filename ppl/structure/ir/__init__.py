"""The intermediate representation: a traced model as a flat program, and as index expressions."""
