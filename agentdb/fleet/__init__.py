"""Many tasks and many files: batches, clusters, folders and the Postgres mirror."""
