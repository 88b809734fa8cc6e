"""The front of the mesh: it checks, tokenizes and places requests, and streams answers."""
