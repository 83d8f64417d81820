"""How `batchwire.write` turns samples into parts."""
