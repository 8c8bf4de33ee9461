"""From users' files to token ids: sources, readers, one Example type, chat rendering."""
