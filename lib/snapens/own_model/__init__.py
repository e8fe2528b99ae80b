"""Snapshot ensembles of the user's own Keras model."""
