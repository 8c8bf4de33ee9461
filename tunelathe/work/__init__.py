"""What each kind of step is asked to do, and what its function is given to do it with.

A `Work` is plain data, so keys are made and steps are sent to workers without importing the code that runs them.
That code is a function `(work, inputs, context) -> Result`, which knows nothing of Prefect, the store or caching.
"""
