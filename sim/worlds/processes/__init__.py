"""Ranks in other processes: the `mpi` world, and the simulator under supervision."""
