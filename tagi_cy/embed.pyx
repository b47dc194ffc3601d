"""The public Cython interface; embed.pxd describes it."""

cimport numpy as cnp
from libc.math cimport isfinite
from libc.stdint cimport uint64_t
from libc.string cimport memset

import numpy as np

from tagi_cy._kernels.core.arrays cimport Table
from tagi_cy._kernels.core.parallel cimport Cancellation, Team, enter_kernel_mode, leave_kernel_mode
from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.workspace cimport VARIANCES, Needs, Workspace, borrow, cached_rows
from tagi_cy._kernels.inference cimport controlled
from tagi_cy._kernels.inference cimport predict as prediction
from tagi_cy._kernels.inference cimport propagate as propagation_kernel
from tagi_cy._kernels.ops.noise cimport Level
from tagi_cy._kernels.simd.table cimport EXACT, Rule, count_blocks, matrix
from tagi_cy.export.runtime cimport Runtime

from tagi_cy._core.cubature import TOLERANCE, checked_tolerance, direction_numbers
from tagi_cy._network import Network
from tagi_cy.surrogate import Surrogate

cnp.import_array()

cdef struct State:
    Cancellation cancellation
    prediction.Job prediction
    controlled.Refinement propagation
    double error, tolerance
    # Arrays that are wiped after a failure, which leaves NaN in their padding.
    char* starts[3]
    char* ends[3]


cdef inline Table table(const double* data, Py_ssize_t width) noexcept nogil:
    return Table(matrix(<char*>data, 8 * width, 8), 8)


cdef inline char* end_of(cnp.ndarray memory) noexcept:
    return cnp.PyArray_BYTES(memory) + len(memory)


cdef inline void wipe(State* state, int index) noexcept nogil:
    memset(state.starts[index], 0, state.ends[index] - state.starts[index])


cdef class Evaluator:
    """A float64 copy of a model as it is now, and the memory for one thread to evaluate it.

    Its methods, ``predict`` and ``propagate``, are for Cython: embed.pxd describes them.

    Parameters
    ----------
    network : Network or Surrogate
        A surrogate must have been fitted.
    propagation : bool, default True
        Without it there is no memory for covariances, and ``propagate`` returns 1.
    tolerance : float or None, default 0.01
        That of the model's own ``propagate``.

    Examples
    --------
    >>> tg.embed.Evaluator(tg.Network([tg.Linear(3, 2)])).n_outputs
    2
    """

    def __cinit__(self, network, bint propagation=True, tolerance=TOLERANCE):
        if isinstance(network, Surrogate):
            self._owners = Runtime(network, propagation, tolerance)
            self.n_inputs, self.n_outputs = network.n_inputs, network.n_outputs
            return
        if not isinstance(network, Network):
            raise TypeError(
                f"An Evaluator takes a Network or a Surrogate, not {type(network).__name__}."
            )
        network = Network._rebuilt(network._state() | {"dtype": "float64", "copies": []})
        cdef Plan plan = network._plan
        cdef Rule rule = network._rule_code
        self.n_inputs, self.n_outputs = plan.n_inputs, plan.n_outputs
        cdef cnp.ndarray memory = np.zeros(
            sizeof(State) + 8 * (self.n_inputs + 1) * self.n_outputs, np.uint8
        )
        cdef State* state = <State*>cnp.PyArray_DATA(memory)
        cdef Team team = Team(1, 0, False, &state.cancellation)
        cdef Py_ssize_t block = cached_rows(plan, 256)
        cdef Workspace space = borrow(plan, Needs(block, VARIANCES, 1, 1, 0, 0, 0))
        self._owners, self._state = [network, memory, space], state
        space.begin(team, rule)
        state.starts[0], state.ends[0] = space.lanes.slots[0].mean, end_of(space.memory)
        state.prediction.plan, state.prediction.block = <void*>plan, block
        state.prediction.lanes = space.lanes
        state.prediction.levels = <Level*>cnp.PyArray_DATA(network._noise)
        calibration = network._calibration and network._calibration.table
        if calibration is not None:
            state.prediction.calibration = <double*>cnp.PyArray_DATA(calibration)
        plan.square_weights(&team, space.lanes, False)
        if not propagation:
            return
        directions = None
        if tolerance is not None:
            state.tolerance = checked_tolerance(tolerance)
            directions = direction_numbers(self.n_inputs, tolerance) if rule == EXACT else None
        cdef controlled.Refinement* job = &state.propagation
        job.tables.n, job.error = 1, &state.error
        job.tables.var = table(<double*>(state + 1), self.n_outputs)
        space = controlled.prepare(
            job, plan, network._single_plan(), True, plan.var, calibration, directions,
            state.tolerance, 1,
        )
        self._owners += [space, directions]
        space.begin(team, rule)
        plan.square_weights(&team, space.lanes, True)
        state.starts[1], state.ends[1] = space.lanes.covariance.matrix.data, end_of(space.memory)
        state.starts[2], state.ends[2] = job.lanes.cubature.principal.data, end_of(space.extra)

    cdef int predict(
        self, Py_ssize_t n, const double* x, double* mean, double* epistemic_var, double* noise_var
    ) noexcept nogil:
        if self._state == NULL:
            return (<Runtime>self._owners).predict(n, x, mean, epistemic_var, noise_var)
        cdef State* state = <State*>self._state
        cdef prediction.Job* job = &state.prediction
        cdef uint64_t mode = enter_kernel_mode()
        cdef Py_ssize_t index
        job.n, job.failed = n, False
        job.x, job.mean = table(x, self.n_inputs), table(mean, self.n_outputs)
        job.var, job.noise = table(epistemic_var, self.n_outputs), table(noise_var, self.n_outputs)
        for index in range(count_blocks(n, job.block)):
            prediction.predict_task(job, index, 0)
        leave_kernel_mode(mode)
        if job.failed:
            wipe(state, 0)
        return job.failed

    cdef int propagate(
        self, const double* mean, const double* cov, double* mean_out, double* cov_out,
        double* cross_cov,
    ) noexcept nogil:
        if self._state == NULL:
            return (<Runtime>self._owners).propagate(mean, cov, mean_out, cov_out, cross_cov)
        cdef State* state = <State*>self._state
        cdef propagation_kernel.Job* job = &state.propagation.tables
        cdef Py_ssize_t width = self.n_inputs, size = self.n_outputs, i, j
        if job.plan == NULL:
            return 1
        for i in range(width):
            for j in range(width):
                if not isfinite(mean[i] + cov[i * width + j]) or cov[i * width + i] < 0:
                    return 1
        cdef uint64_t mode = enter_kernel_mode()
        job.mean_in, job.mean, job.failed = table(mean, width), table(mean_out, size), False
        job.var_in = Table(matrix(<char*>cov, 0, 8 * (width + 1)), 8)
        job.cov_in.first, job.cov.first = table(cov, width), table(cov_out, size)
        job.cross_cov.first = table(cross_cov if cross_cov else <double*>(state + 1) + size, size)
        state.propagation.lanes.has_root = False
        controlled.point_task(&state.propagation, 0, 0)
        leave_kernel_mode(mode)
        if job.failed:
            wipe(state, 1)
            wipe(state, 2)
            return 1
        return 3 if state.error > state.tolerance else 0
