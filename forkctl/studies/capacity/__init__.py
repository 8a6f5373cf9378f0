"""The highest load that each cell holds within its limits."""
