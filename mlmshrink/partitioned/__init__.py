"""Tables whose rows stay in the partitions of a Dask DataFrame.

Each pass runs the in-memory code on every partition, and adds up what that returns in a tree.
Dask is an extra, so only a fit from a Dask DataFrame imports these modules.
"""
