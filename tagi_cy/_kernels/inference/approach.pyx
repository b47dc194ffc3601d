"""Chooses how a Gaussian input goes through a plan: in closed form, or by points with a control.

At the mean parameters, the units of some slots have exact moments. The last of those, the head,
gives the best control: in a dense network, it is the slot before the second activation. Where that
costs more than the points would, the head comes earlier, at the inputs if need be.
"""

from tagi_cy._kernels.core.operation cimport Operation
from tagi_cy._kernels.inference.exactness cimport last_exact

cdef enum:
    CONTROL_COST = 256  # the most that a control may cost, in passes of one point


cdef double covariance_work(Plan plan, int last):
    return sum([(<Operation>operation).full_work for operation in plan.operations[:last]])


cdef double control_work(Plan plan, int head):
    cdef double width = plan.widths[head], size = plan.n_outputs
    cdef double sweeps = min(size, forward_sweeps(plan, head, plan.widths[head]))
    return covariance_work(plan, head) + sweeps * plan.work / 3 + 2 * size * width * (size + width)


cdef Approach approach_for(Plan plan, bint varies, set uncertain, bint calibrated, bint refined):
    cdef int head = last_exact(plan, varies, set(), plan.output)
    cdef bint takes_points = head < plan.output
    if not (varies or uncertain or plan.first_random < plan.output):
        return Approach(0, False, False)  # nothing has a variance
    if not refined or (
        last_exact(plan, varies, uncertain, plan.output) == plan.output
        and not (varies and calibrated)
    ):
        return Approach(plan.output, True, False)
    if not varies and plan.first_random == plan.output:
        return Approach(0, False, False)
    while takes_points and head and control_work(plan, head) > CONTROL_COST * plan.work / 3:
        head = last_exact(plan, varies, set(), head - 1)
    return Approach(head, False, takes_points)
