"""The networks, their optimized clones, storage and batched inference."""
