"""Step 5, carrying a plan out: into files, or into a caller's arrays."""
