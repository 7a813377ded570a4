"""What is trained: `Task`, the built-in task on text, and a module for each of its objectives."""
