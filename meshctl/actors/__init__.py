"""Meshes of hosts, processes and actors, and the server inside each actor process."""
