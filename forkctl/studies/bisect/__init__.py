"""Which upstream commit cost the speed."""
