"""One module a command. Each defines `command`, and imports the library only when it runs."""
