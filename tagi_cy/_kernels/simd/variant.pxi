# One instruction set's module: every loop, and the two tables that point to them.

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport fabs, log, sqrt
from libc.string cimport memcpy

from tagi_cy._kernels.table cimport (
    GELU, LAMBDA, LINEAR, MAX_TERMS, PAIR_BLOCK, Activate, Function, Kernels, Matrix,
    Measure, PairBlock, Product, Rule, Scale, Squares, StepSize, Update, address, corner,
    count_blocks, matrix, round_up,
)

include "lanes.pxi"
include "normal.pxi"
include "product.pxi"
include "elementwise.pxi"
include "series.pxi"
include "near_one.pxi"
include "activation.pxi"
include "pairs.pxi"

cdef Kernels tables[2]


cdef void fill(Kernels* table, real* precision) noexcept:
    table.itemsize = sizeof(real)
    # BLAS copies both operands before it multiplies, which pays only if each entry is then used
    # many times: benchmarks/products.py. It pays sooner where BLAS may have wider vectors.
    table.blas_side = 192 if sizeof(floats) >= 32 else 64 if sizeof(floats) == 16 else 8
    table.product = product_float if real is float else product_double
    table.squares = <Squares>squares[real]
    table.scale = <Scale>scale[real]
    table.activate = <Activate>activate[real]
    table.measure = <Measure>measure[real]
    table.update = <Update>update[real]
    table.describe_pairs = describe_pairs
    table.exact_pairs = exact_pairs
    table.scaled_pairs = scaled_pairs


fill(&tables[0], <float*>NULL)
fill(&tables[1], <double*>NULL)
float32 = PyCapsule_New(&tables[0], "tagi_cy.Kernels", NULL)
float64 = PyCapsule_New(&tables[1], "tagi_cy.Kernels", NULL)
