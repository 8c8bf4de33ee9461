"""Prefect tasks: one for each stage, dispatch to pools, and the run's page. Installed as `tunelathe.tasks`."""
