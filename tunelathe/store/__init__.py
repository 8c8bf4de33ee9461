"""The store: blobs under their SHA-256, and small records that name them, on a local folder or on S3."""
