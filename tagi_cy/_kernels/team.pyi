has_openmp: bool
threaded_work: float

def openmp_threads() -> int: ...
