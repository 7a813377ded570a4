"""The hardware: what it can do, the mesh, where arrays lie, and the processes of a cluster."""
