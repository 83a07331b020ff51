"""The experiments of three companion papers."""
