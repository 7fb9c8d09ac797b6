"""The client side: runs, jobs, and meshes of hosts, processes and actors."""
