"""The time, memory and error of the SVM step, and the cost of the module's other features."""
