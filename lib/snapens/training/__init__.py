"""Batches, the step driver, callbacks, and the training of a study's run."""
