"""The hardware: its features, the mesh, sharding, the processes of a cluster, and caches."""
