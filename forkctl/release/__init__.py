"""What is published of a build: archives, notes, an SBOM, signatures and an image, and checking them."""
