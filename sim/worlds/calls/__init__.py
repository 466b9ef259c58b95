"""mpi4py's point-to-point calls and requests, built once on what each world provides."""
