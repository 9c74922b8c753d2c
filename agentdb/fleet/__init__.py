"""Many tasks and many files: batches, clusters, shards, folders and the Postgres mirror."""
