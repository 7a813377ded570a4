"""The layers and the model as users call them: with keywords, and with every argument checked."""
