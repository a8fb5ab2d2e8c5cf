"""An HTTP server on the engine, with the APIs of OpenAI and Anthropic."""
