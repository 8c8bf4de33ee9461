"""Views of a run for the terminal, Markdown, JSON and HTML, all made from its `RunResult`."""
