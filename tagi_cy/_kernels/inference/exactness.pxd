cimport numpy as cnp

from tagi_cy._kernels.core.plan cimport Plan


cdef set uncertain_operations(Plan plan, cnp.ndarray parameter_var)
cdef int last_exact(Plan plan, bint inputs_vary, set uncertain, int most)
