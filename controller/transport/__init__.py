"""How rows and values get to a worker and back: what lies in the store, and who reads it."""
