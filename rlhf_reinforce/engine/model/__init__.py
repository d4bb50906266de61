"""A transformers model as the engine sees it: its loading, linear layers, output head and memory."""
