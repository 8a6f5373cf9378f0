"""One module or folder for each question that a user asks. A study owns its plan, its record and its page."""
