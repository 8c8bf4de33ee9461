"""Looks after a store: `verify` finds damage, and `gc` frees what nothing needs."""
