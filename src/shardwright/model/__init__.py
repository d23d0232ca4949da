"""Models, written as for one device. Parallelism enters only through `ParallelHooks`."""
