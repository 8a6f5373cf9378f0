"""Each writer turns a document's blocks into one format, and keeps users' text from acting as markup."""
