"""One design and many responses, fitted in batches."""
