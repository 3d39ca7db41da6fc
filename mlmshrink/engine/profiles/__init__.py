"""The minimum of a criterion while one quantity is held fixed."""
