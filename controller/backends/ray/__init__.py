"""Workers as Ray actors. Nothing else in the distribution imports Ray."""
