"""`shardcheck simulate`: an unchanged mpi4py script on simulated ranks, under many schedules."""
