"""Fine-tuning on prefix-tree batches. It must import on a bare GPU image: no Prefect, no S3, no engines."""
