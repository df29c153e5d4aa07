"""When a call is sent, and to whom: order, slots, retries, timeouts and faults."""
