"""Step 1, opening a model: files, folders, hub ids and arrays in memory, each as a `ModelView`."""
