"""This library beside TransferQueue, verl and bare Ray: `python -m benchmarks`."""
