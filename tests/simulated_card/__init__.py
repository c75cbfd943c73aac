"""A CUDA card for a machine that has none. docs/contributing/simulated-card.md says what it proves."""

from tests.simulated_card.install import forget_the_card, simulate

__all__ = ["forget_the_card", "simulate"]
