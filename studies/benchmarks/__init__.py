"""The time, memory and error of the SVM step, and the cost of reading images."""
