"""Everything between a request and `Model.run`, but for the scheduling."""
