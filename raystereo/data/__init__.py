"""Reading datasets, converting them to shards, and sampling training batches."""
