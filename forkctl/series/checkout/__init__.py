"""The llama.cpp/ folder, and changes to it that lose no work."""
