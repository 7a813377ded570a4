"""The parts of the Transformer as pure functions, from vectors to vectors."""
