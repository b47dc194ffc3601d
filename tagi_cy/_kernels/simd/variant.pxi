# One instruction set's module: every loop, and the two tables that point to them.

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport cos, fabs, log, sin, sqrt
from libc.string cimport memcpy, memset

from tagi_cy._kernels.simd.table cimport (
    ADDS, CENTRE_BLOCK, COV_BY_COV, COV_BY_SLOPE, DIVIDES, ELU, EVIDENCE, EXPLAINED, EXPONENTIAL,
    FORMULA, GAIN, GAIN_BY_COV, GELU, LAMBDA, LINEAR, LONG_TERMS, LOSS_ERROR, LOSS_EXCESS,
    LOSS_SHARE, MAX_TERMS, MOMENT_DERIVATIVES, MOST_STEPS, MULTIPLIES, OBSERVED_WIDTH, PAIR_BLOCK,
    RECTIFIER, RESISTED, SIGMOID, SILU, SINE, SOFTPLUS, SQUARE, SQUARED_ERROR, SQUARE_VAR, TANH,
    VAR_BY_BOTH, VAR_BY_COVS, VAR_BY_SLOPES, VAR_BY_VAR, Activate, AdamLoop, AdamStep, Centres,
    ChannelAffine, ChannelSums, ChooseMaxima, Couple, Draw, Family, FollowRoutes, Function, Groups,
    Kernels, Leak, Leaky, Loss, Losses, Matrix, Measure, MovePatches, MoveRuns, Normalise, Observe,
    Observed, PairBlock, Patches, Pool, Product, Route, Rule, Scale, Squares, Step, StepSize,
    Ternary, Update, Warped, Window, address, corner, count_blocks, matrix, mix, round_up, tap_at,
    transposed,
)

include "lanes.pxi"
include "normal.pxi"
include "product.pxi"
include "elementwise.pxi"
include "series.pxi"
include "near_one.pxi"
include "exponential.pxi"
include "smooth.pxi"
include "formula.pxi"
include "rules.pxi"
include "moment_derivatives.pxi"
include "observe.pxi"
include "warp.pxi"
include "correlation.pxi"
include "pairs.pxi"
include "random.pxi"
include "image.pxi"
include "groups.pxi"
include "losses.pxi"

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
    table.observe = <Observe>observe[real]
    table.regress = <Loss>regress[real]
    table.classify = <Loss>classify[real]
    table.measure = <Measure>measure[real]
    table.update_parameters = <Update>update_parameters[real]
    table.adam = <AdamLoop>adam[real]
    table.normals = <Draw>normals[real]
    table.masks = <Draw>masks[real]
    table.add_product = <Ternary>add_product[real]
    table.perturb = <Ternary>perturb[real]
    table.move_runs = <MoveRuns>move_runs[real]
    table.move_patches = <MovePatches>move_patches[real]
    table.choose_maxima = <ChooseMaxima>choose_maxima[real]
    table.pool = <Pool>pool[real]
    table.channel_sums = <ChannelSums>channel_sums[real]
    table.channel_affine = <ChannelAffine>channel_affine[real]
    table.leak = <Leak>leak[real]
    table.follow_routes = <FollowRoutes>follow_routes[real]
    table.normalise = <Normalise>normalise[real]
    table.couple = <Couple>couple[real]
    table.warp_inputs, table.warp_outputs = warp_inputs, warp_outputs
    table.correlate = correlate
    table.scrambled_normals, table.add_noise = scrambled_normals, add_noise
    table.moment_derivatives = moment_derivatives
    table.describe_pairs = describe_pairs
    table.exact_pairs = exact_pairs
    table.scaled_pairs = scaled_pairs


fill(&tables[0], <float*>NULL)
fill(&tables[1], <double*>NULL)
float32 = PyCapsule_New(&tables[0], "tagi_cy.Kernels", NULL)
float64 = PyCapsule_New(&tables[1], "tagi_cy.Kernels", NULL)
