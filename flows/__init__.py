"""Prefect flows, and the server that they run on when there is no other. Installed as `tunelathe.flows`."""
