"""Starts llama-server for a model, with all that forkctl knows of that model and this machine."""
