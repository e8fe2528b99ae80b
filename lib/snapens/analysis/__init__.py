"""Protocols, metrics and intervals, from stored logits."""
