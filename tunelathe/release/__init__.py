"""Takes a run through its gate, and manages the versions that come of it: promotion, import, export and lineage."""
