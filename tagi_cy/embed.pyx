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
from tagi_cy._kernels.inference cimport predict as prediction
from tagi_cy._kernels.inference cimport propagate as propagation_kernel
from tagi_cy._kernels.ops.noise cimport Level
from tagi_cy._kernels.simd.table cimport Rule, count_blocks, matrix

from tagi_cy._network import Network

cnp.import_array()

cdef struct State:
    Cancellation cancellation
    prediction.Job prediction
    propagation_kernel.Job propagation
    # Each workspace's arrays, which are wiped after a failure: it leaves NaN in their padding.
    char* arrays[2]
    Py_ssize_t sizes[2]


cdef inline Table table(const double* data, Py_ssize_t width) noexcept nogil:
    return Table(matrix(<char*>data, 8 * width, 8), 8)


cdef class Evaluator:
    """A float64 copy of a Network as it is now, and the memory for one thread to evaluate it.
    Without `propagation` it has none for covariances, and `propagate` returns 1."""

    def __cinit__(self, network, bint propagation=True):
        if not isinstance(network, Network):
            raise TypeError(
                f"An Evaluator takes a Network, not {type(network).__name__}. For a Surrogate, "
                "use tagi_cy.export_c."
            )
        network = Network._rebuilt(network._state() | {"dtype": "float64", "copies": []})
        cdef Plan plan = network._plan
        cdef Rule rule = network._rule_code
        self.n_inputs, self.n_outputs = plan.n_inputs, plan.n_outputs
        cdef cnp.ndarray memory = np.zeros(
            sizeof(State) + 8 * (self.n_inputs + 4) * self.n_outputs, np.uint8
        )
        cdef State* state = <State*>cnp.PyArray_DATA(memory)
        cdef Team team = Team(1, 0, False, &state.cancellation)
        cdef Py_ssize_t block = cached_rows(plan, 256)
        cdef list spaces = [borrow(plan, Needs(block, VARIANCES, 1, 1, 0, 0))]
        if propagation:
            spaces.append(borrow(plan, propagation_kernel.shape_for(plan, rule, 1, 1, 1, 1).needs))
        cdef Workspace space
        for index, space in enumerate(spaces):
            space.begin(team, rule)
            state.arrays[index] = (
                space.lanes.covariance.matrix.data if index else space.lanes.slots[0].mean
            )
            state.sizes[index] = (
                cnp.PyArray_BYTES(space.memory) + len(space.memory) - state.arrays[index]
            )
        self._owners, self._state = (network, memory, spaces), state

        state.prediction.plan, state.prediction.block = <void*>plan, block
        state.prediction.lanes = (<Workspace>spaces[0]).lanes
        state.prediction.levels = <Level*>cnp.PyArray_DATA(network._noise)
        if network._calibration is not None:
            state.prediction.calibration = <double*>cnp.PyArray_DATA(network._calibration)
        plan.square_weights(&team, state.prediction.lanes, False)
        if propagation:
            state.propagation.plan, state.propagation.lanes = <void*>plan, space.lanes
            state.propagation.n = state.propagation.block = 1
            state.propagation.room = space.needs.rows
            state.propagation.var = table(<double*>(state + 1), self.n_outputs)
            state.propagation.gain.first = table(
                <double*>(state + 1) + self.n_outputs, self.n_outputs
            )

    cdef int predict(
        self, Py_ssize_t n, const double* x, double* mean, double* epistemic_var, double* noise_var
    ) noexcept nogil:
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
            memset(state.arrays[0], 0, state.sizes[0])
        return job.failed

    cdef int propagate(
        self, const double* mean, const double* cov, double* mean_out, double* cov_out,
        double* cross_cov,
    ) noexcept nogil:
        cdef State* state = <State*>self._state
        cdef propagation_kernel.Job* job = &state.propagation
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
        job.cross_cov.first = table(cross_cov, size)
        propagation_kernel.propagate_task(job, 0, 0)
        leave_kernel_mode(mode)
        if job.failed:
            memset(state.arrays[1], 0, state.sizes[1])
        cdef double* scales = state.prediction.calibration
        if job.failed or scales == NULL:
            return job.failed
        # What the calibration adds at the mean input: its variance, less the published one.
        cdef double* var = <double*>(state + 1) + (width + 1) * size
        if self.predict(1, mean, var + size, var, var + 2 * size):
            return 1
        for j in range(size):
            if var[j] > 0:
                cov_out[j * size + j] += max(var[j] - (var[j] - scales[size + j]) / scales[j], 0.0)
        return 0
