#!/usr/bin/env python3
"""`mpi-hello` on the cluster: an Open MPI program that needs no compiler.

Each rank prints "rank R of N on HOST, sum S", where S is the sum of all ranks, by MPI_Allreduce.
"""

import socket
from ctypes import CDLL, RTLD_GLOBAL, byref, c_char, c_int

if __name__ == "__main__":
    mpi = CDLL("libmpi.so.40", RTLD_GLOBAL)
    world, integer, add = (
        byref(c_char.in_dll(mpi, f"ompi_mpi_{name}")) for name in ("comm_world", "int", "op_sum")
    )
    rank, size, total = c_int(), c_int(), c_int()
    mpi.MPI_Init(None, None)
    mpi.MPI_Comm_rank(world, byref(rank))
    mpi.MPI_Comm_size(world, byref(size))
    mpi.MPI_Allreduce(byref(rank), byref(total), 1, integer, add, world)
    print(f"rank {rank.value} of {size.value} on {socket.gethostname()}, sum {total.value}")
    mpi.MPI_Finalize()
