"""The HTTP server: one OpenAI-style API in front of any engine, which follows the registry."""
