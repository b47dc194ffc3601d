from tagi_cy._kernels.core.plan cimport Plan

cdef struct Approach:
    int head           # the slot whose units give the control
    bint closed        # whether the head's moments are all that there is
    bint takes_points  # of the inputs, at the mean parameters


cdef inline Py_ssize_t forward_sweeps(Plan plan, int head, Py_ssize_t width) noexcept nogil:
    """How many find the gains from the inputs, and from a head of that width."""
    return plan.n_inputs + width * (0 < head < plan.output)


cdef double covariance_work(Plan plan, int last)
cdef Approach approach_for(Plan plan, bint varies, set uncertain, bint calibrated, bint refined)
