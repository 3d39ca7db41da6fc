"""From a formula and a table to a `Design`, which says what the columns mean, and its `Rows`."""
