"""The paper's tables and figures, and a contest in which every method is tuned."""
