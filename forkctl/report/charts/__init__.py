"""The reports' pictures, as SVG. Importing any of these modules loads matplotlib."""
