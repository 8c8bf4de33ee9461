"""Prefect tasks, one for each stage. Installed as `tunelathe.tasks`."""
