"""How far into a plan the layer-by-layer moments are exact."""

cimport numpy as cnp
from libc.stdint cimport uint64_t

from tagi_cy._kernels.core.operation cimport Operation, Panel

cnp.import_array()

cdef enum:
    # What is known of a slot's distribution.
    CONSTANT
    GAUSSIAN
    MOMENTS
    NOTHING


cdef set uncertain_operations(Plan plan, cnp.ndarray parameter_var):
    """The targets of those that have a parameter with a variance."""
    cdef uint64_t* bits = <uint64_t*>cnp.PyArray_DATA(parameter_var)
    cdef uint64_t found
    cdef Panel panel
    cdef Py_ssize_t i
    targets = set()
    for panel in plan.panels[:plan.n_panels]:
        if (<Operation>panel.operation).target not in targets:
            found = 0
            for i in range(panel.offset // 8, (panel.offset + panel.size) // 8):
                found |= bits[i]
            if found << 1 and (<Operation>panel.operation).target <= plan.output:
                targets.add((<Operation>panel.operation).target)
    return targets


cdef int last_exact(Plan plan, bint inputs_vary, set uncertain, int most):
    """The last slot up to `most` with exact moments, that every path to the output passes."""
    cdef list states = [GAUSSIAN if inputs_vary else CONSTANT]
    cdef Operation operation
    cdef int state, other, earliest = plan.output, slot
    for operation in plan.operations[:plan.output]:
        state, other = states[operation.source], states[operation.other] if operation.joins else 0
        if operation.activates:
            state = min(state + 1, NOTHING) if state or operation.target in uncertain else CONSTANT
        elif operation.linearised:
            state = state and NOTHING
        elif operation.target in uncertain:
            state = max(state, MOMENTS) if state else GAUSSIAN
        elif operation.is_random:
            state = max(state, other, MOMENTS if other else GAUSSIAN)
        elif operation.joins:
            # The two ways' covariance is exact if one of them is linear (Stein's lemma).
            state = NOTHING if min(state, other) > states[operation.fork] == GAUSSIAN else state
            state = max(state, other)
        states.append(state)
    for slot in range(plan.output, 0, -1):
        if min(earliest, most) >= slot and states[slot] < NOTHING:
            return slot
        operation = plan.operations[slot - 1]
        earliest = min(earliest, operation.source, operation.other if operation.joins else slot)
    return 0


def is_exact(Plan plan, cnp.ndarray parameter_var, bint inputs_vary):
    """Whether the output's moments are, under the exact rule and full covariance."""
    cdef set uncertain = uncertain_operations(plan, parameter_var)
    return last_exact(plan, inputs_vary, uncertain, plan.output) == plan.output
