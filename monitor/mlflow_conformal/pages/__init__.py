"""How each monitor stands, and every page and tag that shows it. They are drawn whole, and never patched."""
