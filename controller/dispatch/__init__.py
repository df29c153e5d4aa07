"""Who gets what: one object a dispatch mode, and the plan of a batch's rows."""
