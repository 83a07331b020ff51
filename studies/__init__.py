"""Tables, figures, benchmarks and companion experiments. Run them through reproduce.sh."""
