"""This library beside verl and bare Ray: `python -m benchmarks`."""
