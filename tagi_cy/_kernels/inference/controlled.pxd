cimport numpy as cnp

from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.state cimport Pass, Slot
from tagi_cy._kernels.core.workspace cimport Workspace
from tagi_cy._kernels.inference cimport propagate
from tagi_cy._kernels.inference.approach cimport Approach
from tagi_cy._kernels.inference.cubature cimport Cubature
from tagi_cy._kernels.simd.table cimport Matrix

cdef struct Lane:
    void* job
    Pass* p
    Pass* single  # of the plan's float32 twin
    Slot* whole  # the pass's slots,
    Slot* bare   # and the same without their variances
    int head     # the slot whose units give the control
    bint is_dense, has_root, is_single
    Matrix centre, root  # x = centre + u root, which for independent inputs is one row of stds
    Matrix gains         # (Y, W), from the head to the outputs
    Matrix offset        # (1, Y), so that the control has no mean
    Matrix half          # (Y, W) or (Y, X)
    Matrix gradients, overlaps, turned  # of the pilot points
    Cubature cubature

cdef struct Refinement:
    propagate.Job tables
    void* single
    Lane* lanes
    double* error
    char* parameter_var
    char* zeros
    const double* calibration  # the table of a LackOfFit, or NULL
    char* uncertain            # for each slot, whether its operation's parameters are
    bint any_uncertain
    Approach approaches[2]     # by whether the inputs vary


cdef Workspace prepare(
    Refinement* job, Plan plan, Plan single, bint whole_input, cnp.ndarray parameter_var,
    cnp.ndarray calibration, directions, double tolerance, int n_threads,
)
cdef void point_task(void* job_, Py_ssize_t point, int thread) noexcept nogil
