"""Step 4, binding adapters to a model and planning the result. Nothing here writes or deletes."""
