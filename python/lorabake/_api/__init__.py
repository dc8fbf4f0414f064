"""The public entry points. Each checks its arguments, and calls the five steps in order."""
