"""Proves, on this node's own cards, that quotas are enforced."""
