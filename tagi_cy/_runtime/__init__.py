"""What the process runs on: the instruction set, threads, BLAS, memory and MPI."""
