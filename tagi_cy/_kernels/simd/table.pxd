# The table of vectorised loops. Each instruction set fills one per precision; everything
# outside simd/ calls through it and so is written once, with addresses and steps in bytes.
#
# Every array that reaches these loops has its rows padded to ROW_BYTES, so no loop has a
# remainder. Padding holds finite numbers, and in parameters it holds zeros.

from libc.stdint cimport uint32_t, uint64_t

cdef enum:
    ROW_BYTES = 64
    # The pair covariance works on blocks of this many units,
    PAIR_BLOCK = 32
    # with at most this many terms of its series, or that many for a long one.
    MAX_TERMS = 64
    LONG_TERMS = 512
    OBSERVED_WIDTH = 128

cdef enum Family:
    RECTIFIER = 0  # max(z, 0) + slope min(z, 0)
    GELU = 1
    SINE = 2
    EXPONENTIAL = 3
    # From here on, covariances are a long series. First come the logistic function's relatives.
    SIGMOID = 4
    TANH = 5
    SOFTPLUS = 6
    SILU = 7
    ELU = 8  # scale · z above zero, and slope · (eᶻ − 1) below
    FORMULA = 9

cdef enum:
    # What a formula's step does, if it does not apply a family from SINE to SILU.
    ADDS = -1
    MULTIPLIES = -2
    DIVIDES = -3
    MOST_STEPS = 16

cdef enum Rule:
    LINEAR = 0
    LAMBDA = 1
    EXACT = 2

cdef enum MomentDerivative:
    # A unit z has the derivative ż, of mean s and variance w, and cov(z, ż) = c. Once activated,
    #     s′ = GAIN s + GAIN_BY_COV c,        c′ = COV_BY_SLOPE s + COV_BY_COV c,
    #     w′ = VAR_BY_VAR w + VAR_BY_SLOPES s² + 2 VAR_BY_BOTH s c + VAR_BY_COVS c².
    GAIN           # E[g]
    GAIN_BY_COV    # E[u]
    COV_BY_SLOPE   # cov(f, g)
    COV_BY_COV     # cov(f, u)
    VAR_BY_VAR     # E[g²]
    VAR_BY_SLOPES  # var(g)
    VAR_BY_BOTH    # cov(g, u)
    VAR_BY_COVS    # var(u) − E[g²]/var(z)
    MOMENT_DERIVATIVES

cdef enum Evidence:
    # One output's sums over a batch. D is the predicted variance of y, and e the noise in units of
    # its level in the row.
    EXPLAINED      # Σ residual²/D
    RESISTED       # Σ noise · (residual/D)²
    SQUARED_ERROR  # Σ residual²
    SQUARE         # Σ E[e² | y]
    SQUARE_VAR     # Σ var[e² | y]
    EVIDENCE

cdef struct Observed:
    # A tile of the outputs' slot, of up to OBSERVED_WIDTH columns.
    Py_ssize_t rows, width, row_step
    char* mean
    char* var
    char* innovation
    char* precision
    char* shift  # NULL, or like those, for E[e | y]²
    char* left   # and var[e | y]
    const double* y    # (rows, width)
    const double* std  # of the noise, likewise
    double* evidence   # a row for each `Evidence`, which is added to
    Py_ssize_t evidence_step

cdef enum Tally:
    # One output's sums over a batch; v is a row's predicted variance and w the noise's share of it.
    LOSS_ERROR   # Σ residual²
    LOSS_EXCESS  # Σ w (residual²/v − 1)
    LOSS_SHARE   # Σ w
    TALLIES

cdef struct Losses:
    # One row's replicas in the outputs' slot, and arrays for its n outputs.
    Py_ssize_t n, replicas, row_step
    void* outputs
    void* innovations
    double* mean  # starts as what is added to the outputs
    double* y
    double* noise    # its variance
    double* shifts   # of the targets, in noise stds; or NULL
    double* tallies  # a row for each `Tally`, which is added to
    bint is_gaussian

cdef struct Warped:
    double* value
    double* slope
    double* by_kappa  # or NULL

cdef enum:
    CENTRE_BLOCK = 32  # a Gaussian process's centres are padded to a multiple of this

cdef struct Centres:
    const double* coordinates  # (width, step), so that one coordinate of all centres is contiguous
    Py_ssize_t width, step
    int order                  # 2 or 3 for Matérn's 5/2 or 7/2, and 0 for the Gaussian kernel

cdef struct Operand:
    double source, scale, shift  # of the step with that number; 0 is z

cdef struct Step:
    double kind
    Operand left, right

cdef struct Function:
    Family family
    int n_steps
    double slope, scale
    const Step* steps

cdef struct Groups:
    # A row's runs of units that are normalised together.
    Py_ssize_t count, length
    bint softmax, centred
    double epsilon

cdef struct Route:
    # A run of the target gains that multiple of a run of the source.
    Py_ssize_t target, source, length
    double weight

cdef struct Matrix:
    char* data
    Py_ssize_t row_step
    Py_ssize_t column_step

cdef struct Product:
    # c = start + a b, of shapes (m, n) = (m, n) + (m, k) (k, n). Rows of c and start are
    # contiguous; start may be c itself, one row with a row_step of 0, or NULL for zero.
    # Unless the rows of b are contiguous, its columns are, and are padded with zeros.
    Py_ssize_t m, n, k
    Matrix a, b, c, start

cdef struct StepSize:
    double length  # Σ var · gradient²: the undamped step's squared length, in prior stds
    double shrink  # the largest var · curvature, if the batch is one row

ctypedef double UnitRow[PAIR_BLOCK]

cdef struct PairBlock:
    # What the pair covariance needs to know of each unit in a block.
    double scale[PAIR_BLOCK]
    double inverse_scale[PAIR_BLOCK]
    double score[PAIR_BLOCK]
    double cdf[PAIR_BLOCK]
    double pdf[PAIR_BLOCK]
    double std_out[PAIR_BLOCK]
    UnitRow* series  # room for as many terms as the plan's activations may need
    Py_ssize_t n_terms
    char padding[ROW_BYTES - 16]

cdef struct AdamStep:
    double rate, epsilon  # with the corrections for the moments' start at zero
    double scale          # of the summed gradient
    double decay          # the weight of the prior
    bint log_stds         # whether the parameters are logarithms of Gaussians' stds

cdef struct Window:
    # A kernel or pool on an image, which is stored line by line with its channels innermost.
    Py_ssize_t height, width, channels
    Py_ssize_t size_y, size_x, stride_y, stride_x, pad_y, pad_x
    Py_ssize_t out_height, out_width

cdef struct Patches:
    # Part of the matrix that has a row for each output pixel of a batch, and a column for each
    # input under the window, ordered by line, position and channel.
    Py_ssize_t first_pixel, n_pixels, first_column, n_columns
    Matrix cells

cdef struct Leaky:
    # One row of a rectifier's units, before and after it. `negative` is E[min(z, 0)].
    void* mean
    void* var
    void* mean_out
    void* var_out
    void* gain
    void* negative

# Loops whose arrays are float* in one table and double* in the other.
ctypedef void (*Squares)(
    Py_ssize_t n, void* mean, void* var, void* square, void* second
) noexcept nogil
ctypedef void (*Scale)(
    Py_ssize_t n, void* gain, int power, void* x, void* out, bint add
) noexcept nogil
ctypedef void (*Activate)(
    Function f, Rule rule, Py_ssize_t n, void* mean, void* var, void* mean_out, void* var_out,
    void* gain,
) noexcept nogil
ctypedef void (*Measure)(
    Py_ssize_t n, void* var, void* gradient, void* curvature, bint one_row, StepSize* size
) noexcept nogil
ctypedef void (*Update)(
    Py_ssize_t n, void* mean, void* var, void* gradient, void* curvature, double damping,
    double trust,
) noexcept nogil
ctypedef void (*Observe)(const Observed* seen, void* unused) noexcept nogil
ctypedef void (*Loss)(const Losses* row, void* unused) noexcept nogil
ctypedef void (*Warp)(
    Py_ssize_t n, const double* x, const double* kappa, double limit, Warped out
) noexcept nogil
ctypedef void (*AdamLoop)(
    Py_ssize_t n, void* value, void* first, void* second, void* gradient, void* precision,
    const AdamStep* step,
) noexcept nogil
ctypedef void (*Draw)(
    Py_ssize_t first, Py_ssize_t n, uint64_t key, double size, void* out
) noexcept nogil
ctypedef void (*Ternary)(Py_ssize_t n, void* a, void* b, void* c, void* out) noexcept nogil
ctypedef void (*MoveRuns)(
    Py_ssize_t n, Py_ssize_t length, void* source, Py_ssize_t source_step, void* target,
    Py_ssize_t target_step, bint add,
) noexcept nogil
ctypedef void (*MovePatches)(
    const Window* w, void* images, Py_ssize_t image_step, const Patches* patches, bint back
) noexcept nogil
ctypedef void (*ChooseMaxima)(const Window* w, void* image, void* out, void* choice) noexcept nogil
ctypedef void (*Pool)(
    const Window* w, void* image, void* out, void* choice, double weight, bint back
) noexcept nogil
ctypedef void (*ChannelSums)(
    Py_ssize_t pixels, Py_ssize_t channels, void* a, void* b, int power, double* total
) noexcept nogil
ctypedef void (*ChannelAffine)(
    Py_ssize_t pixels, Py_ssize_t channels, void* x, void* slope, void* shift, void* out, bint add
) noexcept nogil
ctypedef void (*Leak)(
    Py_ssize_t pixels, Py_ssize_t channels, const Leaky* units, void* slope, void* slope_var
) noexcept nogil
ctypedef void (*FollowRoutes)(
    Py_ssize_t n, const Route* routes, void* source, void* target, int power, bint back
) noexcept nogil
ctypedef void (*Normalise)(
    const Groups* g, void* z, void* var, void* y, void* inverse
) noexcept nogil
ctypedef void (*Couple)(
    const Groups* g, void* y, void* inverse, int power, void* x, void* out, bint add
) noexcept nogil

cdef struct Kernels:
    Py_ssize_t itemsize
    Py_ssize_t blas_side  # products with no shorter side go to BLAS
    void (*product)(const Product* p) noexcept nogil
    Squares squares
    Scale scale
    Activate activate
    Observe observe
    Loss regress, classify
    Measure measure
    Update update_parameters
    AdamLoop adam
    Draw normals, masks
    Ternary add_product, perturb
    MoveRuns move_runs
    MovePatches move_patches
    ChooseMaxima choose_maxima
    Pool pool
    ChannelSums channel_sums
    ChannelAffine channel_affine
    Leak leak
    FollowRoutes follow_routes
    Normalise normalise
    Couple couple
    # The rest is in float64 whatever the table. `moment_derivatives` writes one array, `step`
    # long, for each `MomentDerivative`.
    Warp warp_inputs, warp_outputs
    void (*correlate)(
        const Centres* centres, Py_ssize_t n, const double* point, double* value, double* decline
    ) noexcept nogil
    void (*scrambled_normals)(
        Py_ssize_t n, const uint32_t* digits, const uint32_t* seeds, Py_ssize_t rows, Matrix out
    ) noexcept nogil
    void (*add_noise)(
        Py_ssize_t n, const double* mean, const double* var, const double* noise, double* out
    ) noexcept nogil
    void (*moment_derivatives)(
        Function f, Py_ssize_t n, double* mean, double* var, double* out, Py_ssize_t step
    ) noexcept nogil
    void (*describe_pairs)(
        Function f, const double* mean, const double* var, const double* var_out, PairBlock* block
    ) noexcept nogil
    void (*exact_pairs)(
        Function f, const PairBlock* blocks, Matrix cov, Py_ssize_t first, Py_ssize_t n
    ) noexcept nogil
    void (*scaled_pairs)(
        const double* gain, Matrix cov, Py_ssize_t first, Py_ssize_t n
    ) noexcept nogil


cdef inline Matrix matrix(char* data, Py_ssize_t row_step, Py_ssize_t column_step) noexcept nogil:
    cdef Matrix result
    result.data = data
    result.row_step = row_step
    result.column_step = column_step
    return result


cdef inline char* address(Matrix a, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return a.data + row * a.row_step + column * a.column_step


cdef inline Matrix corner(Matrix a, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return matrix(address(a, row, column), a.row_step, a.column_step)


cdef inline Matrix transposed(Matrix a) noexcept nogil:
    return matrix(a.data, a.column_step, a.row_step)


cdef inline Py_ssize_t count_blocks(Py_ssize_t n, Py_ssize_t block) noexcept nogil:
    return (n + block - 1) // block


cdef inline Py_ssize_t round_up(Py_ssize_t n, Py_ssize_t block) noexcept nogil:
    return count_blocks(n, block) * block


cdef inline Py_ssize_t tap_at(
    const Window* w, Py_ssize_t y, Py_ssize_t x, Py_ssize_t i, Py_ssize_t j
) noexcept nogil:
    """Where the window's pixel (i, j) for the output (y, x) starts in the image, or −1."""
    y, x = y * w.stride_y - w.pad_y + i, x * w.stride_x - w.pad_x + j
    return (y * w.width + x) * w.channels if 0 <= y < w.height and 0 <= x < w.width else -1


cdef inline uint64_t mix(uint64_t z) noexcept nogil:
    """SplitMix64's output function."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)


cdef inline uint64_t subkey(uint64_t key, uint64_t index) noexcept nogil:
    """Every random draw is a function of a key, and a key of the seed and a path of indices."""
    return mix(key + (index + 1) * 0x9E3779B97F4A7C15ULL)
